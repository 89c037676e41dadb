"""Fit attention of 16-bit queries over 8-bit KV, in heads of 512 values, into a gaming card's 99 KiB of shared memory.

With its loads pipelined, a kernel holds each tile both as stored and widened. vLLM has no setting for the stages.
"""

from typing import Any

from triton.runtime import JITFunction
from vllm.v1.attention.ops.triton_decode_attention import _fwd_grouped_kernel_stage1
from vllm.v1.attention.ops.triton_unified_attention import kernel_unified_attention

from strata_patches.replace import require

WIDE = 512


def apply() -> None:
    _without_pipelining(kernel_unified_attention, "query_ptr", "key_cache_ptr", "HEAD_SIZE_PADDED")
    _without_pipelining(_fwd_grouped_kernel_stage1, "Q", "K_Buffer", "BLOCK_DMODEL")


def _without_pipelining(kernel: JITFunction, queries: str, keys: str, width: str) -> None:
    """The last three name arguments, which vLLM gives by name."""
    require({queries, keys, width} <= set(kernel.arg_names), kernel.__name__)

    def run(*args: Any, **kwargs: Any) -> Any:
        if kwargs[width] >= WIDE and kwargs[keys].dtype.itemsize < kwargs[queries].dtype.itemsize:
            kwargs["num_stages"] = 1
        return type(kernel).run(kernel, *args, **kwargs)  # looked up now, since a rehearsal swaps it

    kernel.run = run
