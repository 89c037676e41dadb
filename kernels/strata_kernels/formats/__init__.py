"""Each quant type, described once for every kernel.

Kernels work on *units* of 32 weights, which are four *octets* of eight consecutive weights. A decoder takes

- `base`: a uint8 pointer, aligned to 8 bytes;
- `block`: the byte offset of each unit's block;
- `unit`: the unit's number within its block;
- `grid`: the type's table of points, if it has one;

and returns eight words of byte codes, a scale per octet, and an offset per octet or none. A weight is
`scale * (code - zero) + offset`.
"""

from functools import cache
from typing import Any, NamedTuple

import gguf.quants
import torch

from strata_kernels.formats import grid_blocks, k_blocks, small_blocks
from strata_kernels.quant_types import QuantType


class Format(NamedTuple):
    """What a kernel is compiled for."""

    block_weights: int
    block_bytes: int
    float_type: str = ""  # Triton's name for the elements of a type that needs no decoder
    decode: Any = None
    zero: int = 0
    full_bytes: bool = False  # codes reach past 127
    strided: bool = False  # a unit's octets lie 32 weights apart, so that they share their bytes


_DECODING: dict[str, dict[str, Any]] = {
    "F32": {"float_type": "fp32"},
    "F16": {"float_type": "fp16"},
    "BF16": {"float_type": "bf16"},
    "Q2_0": {"decode": small_blocks.q2_0, "zero": 1},
    "Q4_0": {"decode": small_blocks.q4_0, "zero": 8},
    "Q4_1": {"decode": small_blocks.q4_1},
    "Q5_0": {"decode": small_blocks.q5_0, "zero": 16},
    "Q5_1": {"decode": small_blocks.q5_1},
    "Q8_0": {"decode": small_blocks.q8_0, "zero": 128, "full_bytes": True},
    "IQ4_NL": {"decode": small_blocks.iq4_nl, "zero": 128, "full_bytes": True},
    "MXFP4": {"decode": small_blocks.mxfp4, "zero": 12},
    "Q2_K": {"decode": k_blocks.q2_k, "strided": True},
    "Q3_K": {"decode": k_blocks.q3_k, "zero": 4, "strided": True},
    "Q4_K": {"decode": k_blocks.q4_k},
    "Q5_K": {"decode": k_blocks.q5_k},
    "Q6_K": {"decode": k_blocks.q6_k, "zero": 32, "strided": True},
    "IQ4_XS": {"decode": k_blocks.iq4_xs, "zero": 128, "full_bytes": True},
    "IQ1_S": {"decode": grid_blocks.iq1_s, "zero": 9},
    "IQ1_M": {"decode": grid_blocks.iq1_m, "zero": 9},
    "IQ2_XXS": {"decode": grid_blocks.iq2_xxs, "zero": 64},
    "IQ2_XS": {"decode": grid_blocks.iq2_xs, "zero": 64},
    "IQ2_S": {"decode": grid_blocks.iq2_s, "zero": 64},
    "IQ3_XXS": {"decode": grid_blocks.iq3_xxs, "zero": 64},
    "IQ3_S": {"decode": grid_blocks.iq3_s, "zero": 64},
}


@cache
def format_of(qtype: QuantType) -> Format:
    return Format(qtype.block_weights, qtype.block_bytes, **_DECODING[qtype.name])


@cache
def grid_of(qtype: QuantType, device: torch.device) -> torch.Tensor | None:
    """The decoder's `grid`. The first call copies to the device, so it must precede graph capture."""
    if not qtype.name.startswith(("IQ1", "IQ2", "IQ3")):
        return None
    table = getattr(gguf.quants, qtype.name)
    table.init_grid()
    codes = 8 * (table.grid + 1) if qtype.name.startswith("IQ1") else table.grid + 64
    return torch.from_numpy(codes.astype("uint8").ravel()).to(device)
