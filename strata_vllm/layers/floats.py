"""Floats as ggml's types. Safetensors weights are held as those, so that the same kernels serve them."""

import torch

from strata_kernels.quants.types import BF16, F16, F32
from strata_vllm.formats.gguf.weights import Weight

FLOAT_TYPES = {torch.bfloat16: BF16, torch.float16: F16, torch.float32: F32}


def read_as(weight: Weight, dtype: torch.dtype) -> torch.Tensor:
    is_stored_so = not weight.restore and all(part.qtype == FLOAT_TYPES[dtype] for part in weight.parts)
    return weight.read_stored(dtype) if is_stored_so else weight.read_float().to(dtype)
