"""libggml's conversions between packed blocks and floats, on the CPU."""

import ctypes
from functools import cache
from importlib.metadata import files

import torch

from strata_kernels.quant_types import F32, QuantType

_POINTER, _COUNT = ctypes.c_void_p, ctypes.c_int64


class _TypeTraits(ctypes.Structure):
    """The start of `struct ggml_type_traits`."""

    _fields_ = (
        ("type_name", ctypes.c_char_p),
        ("blck_size", _COUNT),
        ("blck_size_interleave", _COUNT),
        ("type_size", ctypes.c_size_t),
        ("is_quantized", ctypes.c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, _POINTER, _POINTER, _COUNT)),
    )


@cache
def _library() -> ctypes.CDLL:
    path = next(file for file in files("libggml-python") or () if file.name == "libggml-base.so.0")
    library = ctypes.CDLL(str(path.locate()))
    library.ggml_get_type_traits.restype = ctypes.POINTER(_TypeTraits)
    library.ggml_quantize_chunk.argtypes = (ctypes.c_int, _POINTER, _POINTER, _COUNT, _COUNT, _COUNT, _POINTER)
    return library


def dequantize(blocks: torch.Tensor, qtype: QuantType) -> torch.Tensor:
    """uint8 [..., row bytes] to float32 [..., row weights]."""
    blocks = blocks.contiguous()
    if qtype == F32:
        return blocks.view(torch.float32)
    width = blocks.shape[-1] // qtype.block_bytes * qtype.block_weights
    values = torch.empty(*blocks.shape[:-1], width, dtype=torch.float32, device="cpu")
    _library().ggml_get_type_traits(qtype.id).contents.to_float(blocks.data_ptr(), values.data_ptr(), values.numel())
    return values


def quantize(values: torch.Tensor, qtype: QuantType) -> torch.Tensor:
    """Floats [..., row weights] to uint8 [..., row bytes], with every column equally important."""
    values, width = values.float().contiguous(), values.shape[-1]
    blocks = torch.empty(*values.shape[:-1], qtype.num_bytes(width), dtype=torch.uint8, device="cpu")
    importance = torch.ones(width, dtype=torch.float32, device="cpu")
    _library().ggml_quantize_chunk(
        qtype.id, values.data_ptr(), blocks.data_ptr(), 0, values.numel() // width, width, importance.data_ptr()
    )
    return blocks
