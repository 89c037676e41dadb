"""Attention in which all heads share one row for each token or pool, and that row is both key and value."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from strata_kernels.pooled.layout import Ring, Rows
from strata_kernels.pooled.pages import Step, place_of, row_starts

HEADS, KEYS = 16, 32  # of one program, and at a time


class Window(NamedTuple):
    """A token attends to itself and the ring's history, and to a sink for each head, which has no value."""

    ring: Ring
    recent: torch.Tensor
    sinks: torch.Tensor


@triton.jit
def _take_in(
    query: tl.tensor,
    keys: tl.tensor,
    is_there: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    mean: tl.tensor,
    SCALE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    logits = tl.where(is_there[None, :], tl.dot(query, tl.trans(keys)) * SCALE, float("-inf"))
    new_top = tl.maximum(top, tl.max(logits, axis=1))
    kept, shares = tl.exp(top - new_top), tl.exp(logits - new_top[:, None])
    return new_top, total * kept + tl.sum(shares, axis=1), tl.dot(shares.to(keys.dtype), keys, mean * kept[:, None])


@triton.jit
def _attend(
    queries: tl.tensor,
    recent: tl.tensor,
    sinks: tl.tensor,
    picks: tl.tensor,
    cache: tl.tensor,
    places: tl.tensor,
    table: tl.tensor,
    table_stride: tl.int32,
    page_stride: tl.int64,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    HISTORY: tl.constexpr,
    BUDGET: tl.constexpr,
    GROUP: tl.constexpr,
    SCALE: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = (NUM_HEADS + HEADS - 1) // HEADS  # neighbours, so that all but one find the keys in the L2
    token, heads = (tl.program_id(0) // PARTS).to(tl.int64), tl.program_id(0) % PARTS * HEADS + tl.arange(0, HEADS)
    request, position = place_of(places, token)
    if position >= 0:
        columns = tl.arange(0, WIDTH)[None, :]
        own = queries + (token * NUM_HEADS + heads[:, None]) * WIDTH + columns
        query = tl.load(own, heads[:, None] < NUM_HEADS, other=0.0)
        top, total = tl.full((HEADS,), -1e30, tl.float32), tl.zeros((HEADS,), tl.float32)
        mean = tl.zeros((HEADS, WIDTH), tl.float32)
        if recent is not None:
            top = tl.load(sinks + heads, heads < NUM_HEADS, other=0.0)
            total += 1.0
            num_near = tl.minimum(position, HISTORY) + 1
            for first in range(0, num_near, KEYS):
                ages = first + tl.arange(0, KEYS)
                near = recent + (token + (request + 1) * HISTORY - ages[:, None]) * WIDTH + columns
                keys = tl.load(near, ages[:, None] < num_near, other=0.0)
                top, total, mean = _take_in(query, keys, ages < num_near, top, total, mean, SCALE)
        if ROWS is not None:
            num_rows = (position + 1) // ROWS.ratio
            num_skipped = num_rows * 0
            if picks is not None:
                num_skipped = tl.maximum(num_rows // GROUP - BUDGET, 0) * GROUP
            for first in range(0, num_rows - num_skipped, KEYS):
                numbers = first + tl.arange(0, KEYS)
                rows, is_there = numbers + num_skipped, numbers < num_rows - num_skipped
                if picks is not None:
                    is_picked = (numbers < BUDGET * GROUP) & (num_skipped > 0)
                    groups = tl.load(picks + token * BUDGET + numbers // GROUP, is_picked, other=0)
                    rows = tl.where(is_picked, groups * GROUP + numbers % GROUP, rows)
                starts = row_starts(table + request * table_stride, page_stride, rows, is_there, ROWS, BLOCK)
                keys = tl.load(cache + starts[:, None] + columns, is_there[:, None], other=0.0)
                top, total, mean = _take_in(query, keys, is_there, top, total, mean, SCALE)
        tl.store(own, (mean / total[:, None]).to(queries.dtype.element_ty), heads[:, None] < NUM_HEADS)


def attend(
    step: Step,
    cache: torch.Tensor,
    rows: Rows | None,
    queries: torch.Tensor,
    scale: float,
    picks: torch.Tensor | None = None,
    group: int = 1,
    window: Window | None = None,
) -> None:
    """Turns `queries`, contiguous [tokens, heads, width], into their results. Padding is left as it is.

    A token attends to all its complete rows. With `picks`, it attends to those groups of rows, and to the rows that
    fill no group yet.
    """
    num_tokens, num_heads, width = queries.shape
    ring, recent, sinks = window or (None, None, None)
    _attend[(num_tokens * triton.cdiv(num_heads, HEADS),)](
        queries, recent, sinks, picks, cache, step.places, step.table, step.table.stride(0), cache.stride(0), rows,
        step.block_size, ring.history if ring else 0, 0 if picks is None else picks.shape[1], group, scale, num_heads,
        width, HEADS, KEYS, num_warps=8, num_stages=1,
    )  # fmt: skip
