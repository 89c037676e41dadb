"""Where the tokens of a step are, and how their rows get into a page and out of its rings."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from strata_kernels.pooled.layout import Ring, Rows

RECALLED_ROWS, COLUMNS = 8, 512  # of one program
_BEFORE_WRITING, _AFTER_WRITING, _ALL = (tl.constexpr(each) for each in range(3))


class Step(NamedTuple):
    places: torch.Tensor  # int32 [tokens, 3]: its request, its position or -1 for padding, and its request's length
    firsts: torch.Tensor  # int32 [requests + 1], each one's first token
    table: torch.Tensor  # int32 [requests, blocks]
    block_size: int
    most_tokens: int  # of one request in this step
    longest: int  # context


@triton.jit(
    do_not_specialize=["num_tokens", "num_requests"], do_not_specialize_on_alignment=["firsts", "lengths", "slots"]
)
def _locate(
    places: tl.tensor,
    firsts: tl.tensor,
    lengths: tl.tensor,
    slots: tl.tensor,
    num_tokens: tl.int32,
    num_requests: tl.int32,
    REQUESTS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    tokens, requests = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.arange(0, REQUESTS)
    ends = tl.load(firsts + 1 + requests, requests < num_requests, other=1 << 30)
    request = tl.sum((ends[None, :] <= tokens[:, None]).to(tl.int32), axis=1)
    is_there = tokens < num_tokens
    is_real = is_there & (request < num_requests) & (tl.load(slots + tokens, is_there, other=-1) >= 0)
    length, end = tl.load(lengths + request, is_real, other=0), tl.load(firsts + 1 + request, is_real, other=0)
    tl.store(places + 3 * tokens, tl.where(is_real, request, 0), is_there)
    tl.store(places + 3 * tokens + 1, tl.where(is_real, length - end + tokens, -1), is_there)
    tl.store(places + 3 * tokens + 2, length, is_there)


def locate(
    places: torch.Tensor, firsts: torch.Tensor, lengths: torch.Tensor, slots: torch.Tensor, most_requests: int
) -> None:
    """A token with a negative slot is padding, or part of a step that must leave the cache alone."""
    _locate[(triton.cdiv(len(places), 32),)](
        places, firsts, lengths, slots, len(places), len(firsts) - 1, triton.next_power_of_2(most_requests), 32
    )


@triton.jit
def place_of(places: tl.tensor, token: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(places + 3 * token).to(tl.int64), tl.load(places + 3 * token + 1)


@triton.jit
def row_starts(
    blocks: tl.tensor, page_stride: tl.tensor, rows: tl.tensor, mask: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """In the cache. `blocks` is a request's line of the table."""
    PER_PAGE: tl.constexpr = BLOCK // ROWS.ratio
    page = tl.load(blocks + rows // PER_PAGE, mask, other=0).to(tl.int64)
    return page * page_stride + ROWS.offset + rows % PER_PAGE * ROWS.width


@triton.jit
def _put(
    values: tl.tensor,
    cache: tl.tensor,
    places: tl.tensor,
    table: tl.tensor,
    table_stride: tl.int32,
    page_stride: tl.int64,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    request, position = place_of(places, token)
    if position >= 0:
        columns = tl.arange(0, ROWS.width)
        start = row_starts(table + request * table_stride, page_stride, position, position >= 0, ROWS, BLOCK)
        tl.store(cache + start + columns, tl.load(values + token * ROWS.width + columns))


def put(step: Step, cache: torch.Tensor, rows: Rows, values: torch.Tensor) -> None:
    """A row for each token."""
    _put[(len(values),)](
        values.contiguous(), cache, step.places, step.table, step.table.stride(0), cache.stride(0), rows,
        step.block_size,
    )  # fmt: skip


@triton.jit
def _ring_starts(
    blocks: tl.tensor,
    page_stride: tl.tensor,
    positions: tl.tensor,
    mask: tl.tensor,
    RING: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    page = tl.load(blocks + positions // BLOCK, mask, other=0).to(tl.int64)
    return page * page_stride + RING.offset + positions % (RING.history + RING.slack) * RING.width


@triton.jit
def _remember(
    recent: tl.tensor,
    values: tl.tensor,
    cache: tl.tensor,
    places: tl.tensor,
    table: tl.tensor,
    table_stride: tl.int32,
    page_stride: tl.int64,
    RING: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    request, position = place_of(places, token)
    if position >= 0:
        columns = tl.arange(0, COLUMNS)
        row = tl.load(values + token * RING.width + columns, columns < RING.width)
        tl.store(recent + (token + (request + 1) * RING.history) * RING.width + columns, row, columns < RING.width)
        end = tl.minimum(tl.load(places + 3 * token + 2), (position // BLOCK + 1) * BLOCK)
        if position + RING.history + RING.slack >= end:  # no later token of this step takes its place
            start = _ring_starts(table + request * table_stride, page_stride, position, position >= 0, RING, BLOCK)
            tl.store(cache + start + columns, row, columns < RING.width)


@triton.jit(do_not_specialize_on_alignment=["firsts"])
def _recall(
    recent: tl.tensor,
    firsts: tl.tensor,
    cache: tl.tensor,
    places: tl.tensor,
    table: tl.tensor,
    table_stride: tl.int32,
    page_stride: tl.int64,
    RING: tl.constexpr,
    BLOCK: tl.constexpr,
    WHICH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    request = tl.program_id(0).to(tl.int64)
    token = tl.load(firsts + request)
    first = tl.load(places + 3 * token + 1, token < tl.load(firsts + request + 1), other=-1)
    if first > 0:
        rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
        positions = first - RING.history + rows
        is_wanted = (rows < RING.history) & (positions >= 0)
        if WHICH == _BEFORE_WRITING:
            is_wanted &= positions >= first // BLOCK * BLOCK
        if WHICH == _AFTER_WRITING:
            is_wanted &= positions < first // BLOCK * BLOCK
        starts = _ring_starts(table + request * table_stride, page_stride, positions, is_wanted, RING, BLOCK)
        columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        mask = is_wanted & (columns < RING.width)
        own = (token + request * RING.history + rows) * RING.width
        tl.store(recent + own + columns, tl.load(cache + starts + columns, mask), mask)


def with_history(step: Step, cache: torch.Tensor, ring: Ring, values: torch.Tensor) -> torch.Tensor:
    """Writes a step's rows to their rings. Returns each request's history, followed by its rows of this step.

    So token t of request r is row `t + (r + 1) * ring.history`. A long step overwrites its first block's ring, which is
    therefore read first. Earlier blocks are read last, since another request may be filling them in this very step.
    """
    num_requests = len(step.firsts) - 1
    recent = values.new_empty(len(values) + num_requests * ring.history, ring.width)
    shared = cache, step.places, step.table, step.table.stride(0), cache.stride(0), ring, step.block_size
    grid = num_requests, triton.cdiv(ring.history, RECALLED_ROWS), triton.cdiv(ring.width, COLUMNS)
    if is_long := step.most_tokens > ring.slack:
        _recall[grid](recent, step.firsts, *shared, _BEFORE_WRITING, RECALLED_ROWS, COLUMNS)
    _remember[(len(values),)](recent, values.contiguous(), *shared, triton.next_power_of_2(ring.width))
    _recall[grid](recent, step.firsts, *shared, _AFTER_WRITING if is_long else _ALL, RECALLED_ROWS, COLUMNS)
    return recent
