"""Packed test weights, with ggml's own reading of them."""

import ctypes

import pytest
import torch

from strata_kernels.quants import ggml
from strata_kernels.quants import types as quant_types

every_type = pytest.mark.parametrize("qtype", quant_types.ALL, ids=lambda qtype: qtype.name)


def quantize(values, qtype):
    """Floats [..., row weights] to uint8 [..., row bytes], with every column equally important."""
    values, width = values.float().contiguous(), values.shape[-1]
    blocks = torch.empty(*values.shape[:-1], qtype.num_bytes(width), dtype=torch.uint8, device="cpu")
    importance = torch.ones(width, dtype=torch.float32, device="cpu")
    function, pointer, count = ggml.base_library().ggml_quantize_chunk, ctypes.c_void_p, ctypes.c_int64
    function.argtypes = ctypes.c_int, pointer, pointer, count, count, count, pointer
    function(qtype.id, values.data_ptr(), blocks.data_ptr(), 0, values.numel() // width, width, importance.data_ptr())
    return blocks


def random_blocks(qtype, *shape, seed=0):
    """uint8 [..., row bytes], and its float32 values. Magnitudes vary along a row, so that sub-block scales do."""
    generator = torch.Generator().manual_seed(seed)
    spread = torch.rand(*shape[:-1], -(-shape[-1] // 16), generator=generator).repeat_interleave(16, -1)
    values = torch.randn(shape, generator=generator) * (0.2 + spread[..., : shape[-1]]) / shape[-1] ** 0.5
    blocks = quantize(values, qtype)
    return blocks, ggml.dequantize(blocks, qtype)


def awkward_width(qtype):
    """An odd number of blocks, so that rows start at every alignment that the type allows."""
    return 72 if qtype.is_float else 3 * qtype.block_weights


def relative_error(actual, expected):
    return float((actual.cpu().double() - expected.double()).norm() / expected.double().norm())
