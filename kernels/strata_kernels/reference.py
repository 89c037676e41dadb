"""The kernels' arithmetic in plain torch on ggml's dequantization. With no GPU, dense layers run on it."""

from collections.abc import Callable, Sequence

import torch
from torch.nn import functional

from strata_kernels.experts import activation
from strata_kernels.quants import ggml
from strata_kernels.quants.types import QuantType

_EXPANDED_WEIGHTS = 1 << 21  # stays in the L3


def linear(blocks: torch.Tensor, qtype: QuantType, x: torch.Tensor) -> torch.Tensor:
    """float32 `x @ weights.T`, for uint8 `blocks` [rows, row bytes]."""
    x, rows_at_once = x.float(), max(1, _EXPANDED_WEIGHTS // x.shape[-1])
    return torch.cat(
        [functional.linear(x, ggml.dequantize(rows, qtype)) for rows in blocks.split(rows_at_once)], dim=-1
    )


def experts(
    matrices: Callable[[int], Sequence[tuple[torch.Tensor, QuantType]]],
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
) -> torch.Tensor:
    """The routed experts' weighted sum. `matrices(expert)` gives its gate, up and down blocks."""
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids[ids >= 0].unique().tolist():
        tokens, choices = (ids == expert).nonzero(as_tuple=True)
        gate, up, down = matrices(expert)
        middle = activation.reference(linear(*gate, x[tokens]), linear(*up, x[tokens]))
        total.index_add_(0, tokens, linear(*down, middle) * weights[tokens, choices, None])
    return total.to(x.dtype)
