"""A packed matrix product in plain torch, on ggml's dequantization. With no GPU, dense layers run on it."""

import torch
from torch.nn import functional

from strata_kernels.quants import ggml
from strata_kernels.quants.types import QuantType

_EXPANDED_WEIGHTS = 1 << 21  # stays in the L3


def linear(blocks: torch.Tensor, qtype: QuantType, x: torch.Tensor) -> torch.Tensor:
    """float32 `x @ weights.T`, for uint8 `blocks` [rows, row bytes]."""
    x, rows_at_once = x.float(), max(1, _EXPANDED_WEIGHTS // x.shape[-1])
    return torch.cat(
        [functional.linear(x, ggml.dequantize(rows, qtype)) for rows in blocks.split(rows_at_once)], dim=-1
    )
