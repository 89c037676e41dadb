"""Each quant type, described once for every kernel.

Kernels work on *units* of 32 weights, which are four *octets* of eight consecutive weights. A decoder takes

- `base`: a uint8 pointer, aligned to 8 bytes, and to 16 if its blocks are a multiple of that long;
- `block`: the byte offset of each unit's block;
- `unit`: the unit's number within its block;
- `grid`: the type's table of points, if it has one. Like `base`, it may be an address in shared memory;

and returns eight words of byte codes, a scale per octet, and an offset per octet or none. A weight is
`scale * (code - zero) + offset`. FP8's codes are floats, which `tiles.py` and `half2.py` read as such.
"""

from functools import cache
from typing import Any, NamedTuple

import gguf.quants
import torch
import triton
import triton.language as tl

from strata_kernels.quants import float_blocks, grid_blocks, k_blocks, small_blocks
from strata_kernels.quants.types import QuantType


class Format(NamedTuple):
    """What a kernel is compiled for. Plain values only: Triton hands them to its compile hooks as JSON."""

    name: str
    block_weights: int
    block_bytes: int
    zero: int = 0
    full_bytes: bool = False  # codes reach past 127
    strided: bool = False  # a unit's octets lie 32 weights apart, so that they share their bytes
    has_signs: bool = False  # stored apart from the magnitudes
    middle: int = 0  # of the codes, for a type with offsets
    grid_bytes: int = 0
    is_fp8: bool = False
    has_half_scales: bool = False  # one for 16 weights, not for 32 or more


_CODES: dict[str, dict[str, Any]] = {
    "Q2_0": {"zero": 1},
    "Q4_0": {"zero": 8},
    "Q4_1": {"middle": 8},
    "Q5_0": {"zero": 16},
    "Q5_1": {"middle": 16},
    "Q8_0": {"zero": 128, "full_bytes": True},
    "IQ4_NL": {"zero": 128, "full_bytes": True},
    "MXFP4": {"zero": 12},
    **{name: {"zero": float_blocks.FP4_ZERO.value, "has_half_scales": True} for name in ("NVFP4", "SCALED_NVFP4")},
    "Q2_K": {"middle": 2, "strided": True, "has_half_scales": True},
    "Q3_K": {"zero": 4, "strided": True, "has_half_scales": True},
    "Q4_K": {"middle": 8},
    "Q5_K": {"middle": 16},
    "Q6_K": {"zero": 32, "strided": True, "has_half_scales": True},
    "IQ4_XS": {"zero": 128, "full_bytes": True},
    "IQ1_S": {"zero": 9},
    "IQ1_M": {"zero": 9, "has_half_scales": True},
    "IQ2_XXS": {"zero": 64, "has_signs": True},
    "IQ2_XS": {"zero": 64, "has_signs": True, "has_half_scales": True},
    "IQ2_S": {"zero": 64, "has_signs": True, "has_half_scales": True},
    "IQ3_XXS": {"zero": 64, "has_signs": True},
    "IQ3_S": {"zero": 64, "has_signs": True},
}


@cache
def format_of(qtype: QuantType) -> Format:
    grid = grid_of(qtype, torch.device("cpu"))
    described = Format(qtype.name, qtype.block_weights, qtype.block_bytes, **_CODES.get(qtype.name, {}))
    return described._replace(grid_bytes=0 if grid is None else len(grid), is_fp8=qtype.is_fp8)


@cache
def grid_of(qtype: QuantType, device: torch.device) -> torch.Tensor | None:
    """The decoder's `grid`. The first call copies to the device, so it must precede graph capture."""
    if not qtype.name.startswith(("IQ1", "IQ2", "IQ3")):
        return None
    table = getattr(gguf.quants, qtype.name)
    table.init_grid()
    codes = 8 * (table.grid + 1) if qtype.name.startswith("IQ1") else table.grid
    return torch.from_numpy(codes.astype("uint8").ravel()).to(device)


@triton.jit
def decode(
    base: tl.tensor,
    block: tl.tensor,
    unit: tl.tensor,
    grid: tl.tensor,
    FORMAT: tl.constexpr,
    WIDEST: tl.constexpr = 8,
    APART: tl.constexpr = False,
) -> tl.tuple:
    """WIDEST is in bytes a load. 16 suits only columns with an element a thread: Triton lays out tiles by its loads.

    With APART, a type that `has_signs` gives its magnitudes as codes, and each octet's sign bits in place of offsets.
    """
    if FORMAT.name == "Q2_0":
        decoded = small_blocks.q2_0(base, block, unit, grid)
    elif FORMAT.name == "Q4_0":
        decoded = small_blocks.q4_0(base, block, unit, grid)
    elif FORMAT.name == "Q4_1":
        decoded = small_blocks.q4_1(base, block, unit, grid)
    elif FORMAT.name == "Q5_0":
        decoded = small_blocks.q5_0(base, block, unit, grid)
    elif FORMAT.name == "Q5_1":
        decoded = small_blocks.q5_1(base, block, unit, grid)
    elif FORMAT.name == "Q8_0":
        decoded = small_blocks.q8_0(base, block, unit, grid)
    elif FORMAT.name == "IQ4_NL":
        decoded = small_blocks.iq4_nl(base, block, unit, grid)
    elif FORMAT.name == "MXFP4":
        decoded = small_blocks.mxfp4(base, block, unit, grid)
    elif FORMAT.name == "NVFP4":
        decoded = float_blocks.nvfp4(base, block, unit, HAS_FACTOR=False)
    elif FORMAT.name == "SCALED_NVFP4":
        decoded = float_blocks.nvfp4(base, block, unit, HAS_FACTOR=True)
    elif FORMAT.is_fp8:
        decoded = float_blocks.fp8(base, block, unit, FORMAT)
    elif FORMAT.name == "Q2_K":
        decoded = k_blocks.q2_k(base, block, unit, grid)
    elif FORMAT.name == "Q3_K":
        decoded = k_blocks.q3_k(base, block, unit, grid)
    elif FORMAT.name == "Q4_K":
        decoded = k_blocks.q4_k(base, block, unit, grid, WIDEST)
    elif FORMAT.name == "Q5_K":
        decoded = k_blocks.q5_k(base, block, unit, grid, WIDEST)
    elif FORMAT.name == "Q6_K":
        decoded = k_blocks.q6_k(base, block, unit, grid)
    elif FORMAT.name == "IQ4_XS":
        decoded = k_blocks.iq4_xs(base, block, unit, grid)
    elif FORMAT.name == "IQ1_S":
        decoded = grid_blocks.iq1_s(base, block, unit, grid)
    elif FORMAT.name == "IQ1_M":
        decoded = grid_blocks.iq1_m(base, block, unit, grid)
    elif FORMAT.name == "IQ2_XXS":
        decoded = grid_blocks.iq2_xxs(base, block, unit, grid, APART)
    elif FORMAT.name == "IQ2_XS":
        decoded = grid_blocks.iq2_xs(base, block, unit, grid, APART)
    elif FORMAT.name == "IQ2_S":
        decoded = grid_blocks.iq2_s(base, block, unit, grid, APART)
    elif FORMAT.name == "IQ3_XXS":
        decoded = grid_blocks.iq3_xxs(base, block, unit, grid, APART)
    elif FORMAT.name == "IQ3_S":
        decoded = grid_blocks.iq3_s(base, block, unit, grid, APART)
    return decoded
