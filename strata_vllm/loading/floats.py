"""Safetensors weights are held as ggml's float types, so that the same kernels serve them."""

import torch

from strata_kernels.quant_types import BF16, F16, F32

FLOAT_TYPES = {torch.bfloat16: BF16, torch.float16: F16, torch.float32: F32}
