"""With no GPU, run qwen4_exp's sparse attention in Triton's interpreter.

The model has no CPU path. Besides Triton kernels it calls three CUDA ops, and two of its launchers refuse CPU tensors.
"""

from typing import Any

import torch
from vllm import _custom_ops
from vllm.model_executor.layers.rotary_embedding.common import ApplyRotaryEmb
from vllm.models.qwen4_exp.nvidia.ops import qsa

from strata_patches.replace import replace


class _PassesForCuda(torch.Tensor):
    is_cuda = True
    __torch_function__ = torch._C._disabled_torch_function_impl


def apply() -> None:
    @replace(ApplyRotaryEmb, "forward_cuda")
    def rotate(stock: Any, self: ApplyRotaryEmb, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self.forward_native(*args, **kwargs)

    @replace(_custom_ops, "reshape_and_cache_flash", expects=("key_cache", "slot_mapping"))
    def store(
        stock: Any, key: Any, value: Any, key_cache: Any, value_cache: Any, slot_mapping: Any, *rest: Any
    ) -> None:
        (tokens,) = (slot_mapping >= 0).nonzero(as_tuple=True)
        place = slot_mapping[tokens] // key_cache.shape[1], slot_mapping[tokens] % key_cache.shape[1]
        key_cache[place], value_cache[place] = key[tokens], value[tokens]

    def top_k(logits: Any, lengths: Any, out: Any, workspace: Any, k: int, width: int) -> None:
        out.fill_(-1)
        for row, length in zip(range(len(logits)), lengths.flatten().tolist(), strict=False):
            out[row, : min(length, k)] = logits[row, :length].topk(min(length, k)).indices

    torch.ops._C.persistent_topk = top_k

    for name, checked in (("qsa_store_cache_rows", "cache"), ("qsa_compress_groups_with_ratio", "raw_keys")):

        @replace(qsa, name, expects=(checked,))
        def launch(stock: Any, first: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            return stock(first.as_subclass(_PassesForCuda), *args, **kwargs)
