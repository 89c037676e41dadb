"""Which pools each token attends to: those whose keys score highest against its index queries."""

import torch
import triton
import triton.language as tl

from strata_kernels.pooled.layout import Rows
from strata_kernels.pooled.pages import Step, place_of, row_starts

SCORES_BYTES = 32 << 20  # the most that is held at a time
KEYS, SCANNED = 64, 4096  # at a time, of one program
SCORING_PROGRAMS = 256  # at least, so that a single token fills the card


@triton.jit(do_not_specialize=["first_token", "scores_stride"])
def _score(
    scores: tl.tensor,
    queries: tl.tensor,
    weights: tl.tensor,
    first_token: tl.int32,
    scores_stride: tl.int32,
    cache: tl.tensor,
    places: tl.tensor,
    table: tl.tensor,
    table_stride: tl.int32,
    page_stride: tl.int64,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    BUDGET: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    line = tl.program_id(0).to(tl.int64)
    token = first_token + line
    request, position = place_of(places, token)
    count = (position + 1) // ROWS.ratio
    if (count > BUDGET) & (tl.program_id(1) * KEYS < count):
        heads, columns = tl.arange(0, HEADS)[:, None], tl.arange(0, ROWS.width)[None, :]
        query = tl.load(queries + (token * NUM_HEADS + heads) * ROWS.width + columns, heads < NUM_HEADS, other=0.0)
        weight = tl.load(weights + token * NUM_HEADS + heads, heads < NUM_HEADS, other=0.0).to(tl.float32)
        for first in range(tl.program_id(1) * KEYS, count, tl.num_programs(1) * KEYS):
            rows = first + tl.arange(0, KEYS)
            starts = row_starts(table + request * table_stride, page_stride, rows, rows < count, ROWS, BLOCK)
            keys = tl.load(cache + starts[:, None] + columns, rows[:, None] < count, other=0.0)
            score = tl.sum(tl.maximum(tl.dot(query, tl.trans(keys)), 0.0) * weight, axis=0)
            bits = score.to(tl.int32, bitcast=True)
            tl.store(scores + line * scores_stride + rows, bits ^ ((bits >> 31) & 0x7FFFFFFF), rows < count)


@triton.jit
def _count_from(scores: tl.tensor, count: tl.tensor, least: tl.tensor, SCANNED: tl.constexpr) -> tl.tensor:
    found = tl.zeros((SCANNED,), tl.int32)
    for first in range(0, count, SCANNED):
        rows = first + tl.arange(0, SCANNED)
        found += ((rows < count) & (tl.load(scores + rows, rows < count, other=0) >= least)).to(tl.int32)
    return tl.sum(found)


@triton.jit(do_not_specialize=["first_token", "scores_stride"])
def _select(
    picks: tl.tensor,
    scores: tl.tensor,
    first_token: tl.int32,
    scores_stride: tl.int32,
    places: tl.tensor,
    RATIO: tl.constexpr,
    BUDGET: tl.constexpr,
    SCANNED: tl.constexpr,
) -> None:
    """Scores are integers in the order of their floats. Bisection finds the last one taken; ties go to the first."""
    line = tl.program_id(0).to(tl.int64)
    token = first_token + line
    count = (tl.load(places + 3 * token + 1) + 1) // RATIO
    if count > BUDGET:
        own = scores + line * scores_stride
        low, high = tl.full((), -(1 << 31), tl.int64), tl.full((), 1 << 31, tl.int64)
        num_above = tl.zeros((), tl.int32)  # from `high` up
        while (high - low > 1) & (num_above < BUDGET):
            middle = (low + high) >> 1
            found = _count_from(own, count, middle.to(tl.int32), SCANNED)
            low, high = tl.where(found > BUDGET, middle, low), tl.where(found > BUDGET, high, middle)
            num_above = tl.where(found > BUDGET, num_above, found)
        num_taken, num_ties = tl.zeros((), tl.int32), BUDGET - num_above
        for first in range(0, count, SCANNED):
            rows = first + tl.arange(0, SCANNED)
            score = tl.load(own + rows, rows < count, other=0).to(tl.int64)
            ties = ((rows < count) & (score == low)).to(tl.int32)
            is_taken = ((rows < count) & (score >= high)) | ((ties > 0) & (tl.cumsum(ties, 0) <= num_ties))
            taken = is_taken.to(tl.int32)
            tl.store(picks + token * BUDGET + num_taken + tl.cumsum(taken, 0) - 1, rows, is_taken)
            num_taken += tl.sum(taken)
            num_ties -= tl.sum(ties)


def pick(
    step: Step, cache: torch.Tensor, keys: Rows, queries: torch.Tensor, weights: torch.Tensor, budget: int
) -> torch.Tensor:
    """int32 [tokens, budget], in rising order. A token with no more pools than that takes all, and its line is unset.

    A pool's score is the sum over heads of `weight * relu(query . key)`. `queries` are [tokens, heads, width].
    """
    num_tokens, num_heads = weights.shape
    longest = max(1, step.longest // keys.ratio)
    scores = torch.empty(
        min(num_tokens, max(1, SCORES_BYTES // (4 * longest))), longest, dtype=torch.int32, device=cache.device
    )
    picks, queries, weights = scores.new_empty(num_tokens, budget), queries.contiguous(), weights.contiguous()
    for first in range(0, num_tokens, len(scores)):
        count = min(len(scores), num_tokens - first)
        _score[count, min(triton.cdiv(longest, KEYS), triton.cdiv(SCORING_PROGRAMS, count))](
            scores, queries, weights, first, longest, cache, step.places, step.table, step.table.stride(0),
            cache.stride(0), keys, step.block_size, budget, num_heads, max(16, triton.next_power_of_2(num_heads)), KEYS,
            num_stages=1,
        )  # fmt: skip
        _select[(count,)](picks, scores, first, longest, step.places, keys.ratio, budget, SCANNED, num_warps=16)
    return picks
