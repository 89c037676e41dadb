"""Chooses the CPU's dot product for a type: ours where the CPU can run it, and ggml's otherwise."""

import ctypes
from functools import cache

import gguf.quants
import numpy as np
import torch

from strata_kernels import native
from strata_kernels.native.structures import CpuMatrix
from strata_kernels.quants import ggml
from strata_kernels.quants.types import QuantType

# Type: the quantizer of its inputs, and the columns in one of that quantizer's groups.
AVX512_INPUTS = {
    "Q4_K": ("q4_k", 256),
    "Q5_1": ("q5_1", 128),
    "Q8_0": ("bytes", 128),
    "IQ4_NL": ("bytes", 128),
    "Q2_0": ("quads", 256),
    "IQ2_S": ("quads", 256),
    "IQ3_XXS": ("quads", 256),
    "IQ3_S": ("quads", 256),
}
_GROUP_HEAD_BYTES = 128  # `struct input` in avx512.h
_Q2_0_INPUT_BYTES = 72  # for 64 values, with AVX2


def has_avx512() -> bool:
    return {"avx512f", "avx512bw", "avx512vl", "avx512_vnni", "avx512vbmi"} <= ggml.cpu_flags()


def describe(qtype: QuantType, num_columns: int, allows_avx512: bool = True) -> CpuMatrix:
    helper: int | None = None
    if allows_avx512 and qtype.name in AVX512_INPUTS and has_avx512() and not ggml.has_own_build():
        inputs, group = AVX512_INPUTS[qtype.name]
        quantize, dot = _address(f"avx512_quantize_{inputs}"), _address(f"avx512_dot_{qtype.name.lower()}")
        input_bytes = -(-num_columns // group) * (_GROUP_HEAD_BYTES + group)
        if qtype.name.startswith("IQ"):
            helper = _tables(qtype.name).data_ptr()
    elif qtype.name == "Q2_0" and ggml.has_avx2():
        quantize, dot = _address("q2_0_quantize"), _address("q2_0_dot")
        input_bytes = num_columns // 64 * _Q2_0_INPUT_BYTES
    else:
        quantize, helper, input_bytes = ggml.dot_product(qtype, num_columns)
        dot = _address("ggml_dot")
    return CpuMatrix(quantize, dot, helper, num_columns, qtype.num_bytes(num_columns), input_bytes)


def _address(name: str) -> int | None:
    return ctypes.cast(getattr(native.library(), f"strata_{name}"), ctypes.c_void_p).value


@cache
def _tables(name: str) -> torch.Tensor:
    """Kept for good, since C holds the address. Torch aligns it to the 64 bytes that a vector needs."""
    values = np.tile(gguf.quants.IQ4_NL.kvalues, 4) + 128 if name == "IQ4_NL" else _pack_grid(name)
    return torch.tensor(values, dtype=torch.uint8, device="cpu")


def _pack_grid(name: str) -> np.ndarray:
    """`struct grid` in avx512_grid_blocks.c."""
    source = getattr(gguf.quants, name)
    source.init_grid()
    points = source.grid[0, 0].astype(np.int64)
    levels, field_bits = np.unique(points), (len(np.unique(points)) - 1).bit_length()
    fields = np.searchsorted(levels, points).reshape(len(points), 2, -1)
    halves = (fields << field_bits * np.arange(fields.shape[-1])).sum(-1)
    named = (np.arange(64) >> field_bits * np.arange(3)[:, None]) % (1 << field_bits)
    return np.concatenate([levels.take(named, mode="clip").ravel(), halves.T.ravel()])
