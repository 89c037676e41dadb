"""With no GPU, compute Mamba 2 and short convolutions with functions of ours.

vLLM's versions call C++ kernels that only its CPU build has.
"""

from collections.abc import Callable
from typing import Any

from vllm import _cpu_ops
from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d

from strata_patches.replace import replace


def apply(convolve_next: Callable[..., Any], scan: Callable[..., None], advance_next: Callable[..., None]) -> None:
    for owner, name, expects, ours in (
        (causal_conv1d, "causal_conv1d_update_cpu_vec", ("conv_state_indices",), convolve_next),
        (_cpu_ops, "mamba_chunk_scan_fwd_cpu", ("chunk_states", "cu_chunk_seqlens"), scan),
        (_cpu_ops, "selective_state_update_cpu", ("dst_state_batch_indices", "null_block_id"), advance_next),
    ):
        replace(owner, name, expects=expects)(lambda stock, *args, ours=ours: ours(*args))
