"""A run of tokens becomes one row: each column is their mean, weighted by a softmax over their gates."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from strata_kernels.pooled.layout import Ring, Rows
from strata_kernels.pooled.pages import Step, place_of, row_starts
from strata_kernels.pooled.rotation import normalized, rotated

TOKENS = 8  # at a time


class Finish(NamedTuple):
    """The row gets an RMS norm, and is rotated to the position of its first token."""

    weight: torch.Tensor
    eps: float
    frequencies: torch.Tensor


@triton.jit
def _pool(
    recent: tl.tensor,
    biases: tl.tensor,
    weight: tl.tensor,
    frequencies: tl.tensor,
    cache: tl.tensor,
    places: tl.tensor,
    table: tl.tensor,
    table_stride: tl.int32,
    page_stride: tl.int64,
    RING: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    FIRST_COLUMN: tl.constexpr,
    RUNS: tl.constexpr,
    EPS: tl.constexpr,
    PAIRS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    request, position = place_of(places, token)
    if (position >= 0) & ((position + 1) % ROWS.ratio == 0):
        SPAN: tl.constexpr = RUNS * ROWS.ratio
        columns, last_row = tl.arange(0, ROWS.width)[None, :], token + (request + 1) * RING.history
        top = tl.full((1, ROWS.width), -1e30, tl.float32)
        total, mean = tl.zeros_like(top), tl.zeros_like(top)
        for first in range(0, SPAN, TOKENS):
            members = first + tl.arange(0, TOKENS)[:, None]
            is_there = (members < SPAN) & (position + 1 - SPAN + members >= 0)
            own = members // ROWS.ratio * ROWS.width + columns
            values = recent + (last_row + 1 - SPAN + members) * RING.width + FIRST_COLUMN + own
            gates = tl.load(values + RUNS * ROWS.width, is_there, other=0.0).to(tl.float32)
            gates += tl.load(biases + members % ROWS.ratio * RUNS * ROWS.width + own, is_there, other=0.0)
            gates = tl.where(is_there, gates, float("-inf"))
            new_top = tl.maximum(top, tl.max(gates, axis=0)[None, :])
            kept, shares = tl.exp(top - new_top), tl.exp(gates - new_top)
            mean = mean * kept + tl.sum(shares * tl.load(values, is_there, other=0.0).to(tl.float32), axis=0)[None, :]
            total = total * kept + tl.sum(shares, axis=0)[None, :]
            top = new_top
        mean /= total
        if EPS is not None:
            mean = normalized(mean, EPS) * tl.load(weight + columns).to(tl.float32)
            mean = rotated(mean, position + 1 - ROWS.ratio, frequencies, PAIRS)
        blocks = table + request * table_stride
        start = row_starts(blocks, page_stride, position // ROWS.ratio, position >= 0, ROWS, BLOCK)
        tl.store(cache + start + columns, mean.to(cache.dtype.element_ty))


def pool(
    step: Step,
    cache: torch.Tensor,
    rows: Rows,
    ring: Ring,
    recent: torch.Tensor,
    biases: torch.Tensor,
    first_column: int = 0,
    finish: Finish | None = None,
) -> None:
    """Writes the rows that this step completes. From `first_column`, `recent` has each token's values, then its gates.

    `biases` are float32 [ratio, runs * width], for the gates. With two runs, a row also takes in the run before its
    own, by the first half of those tokens' columns.
    """
    weight, eps, frequencies = finish or (None, None, None)
    _pool[(len(step.places),)](
        recent, biases, weight, frequencies, cache, step.places, step.table, step.table.stride(0), cache.stride(0),
        ring, rows, step.block_size, first_column, biases.shape[1] // rows.width, eps,
        0 if frequencies is None else len(frequencies), TOKENS,
    )  # fmt: skip
