"""Attention of prompts over latents that have been expanded into a key and a value for each head."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl


class Tile(NamedTuple):
    queries: int
    keys: int
    num_warps: int


NARROW, WIDE = Tile(128, 64, 8), Tile(64, 32, 4)  # the quickest that fit a gaming card's shared memory


class Requests(NamedTuple):
    """Where each one's rows start, and then where the last one's end."""

    query_starts: torch.Tensor
    key_starts: torch.Tensor
    most_queries: int


@triton.jit
def _load(
    rows: tl.tensor, is_there: tl.tensor, FIRST: tl.constexpr, ROOM: tl.constexpr, END: tl.constexpr
) -> tl.tensor:
    columns = FIRST + tl.arange(0, ROOM)[None, :]
    return tl.load(rows[:, None] + columns, is_there[:, None] & (columns < END), other=0.0)


@triton.jit(do_not_specialize=["query_starts", "key_starts", "num_tokens", "is_causal"])
def _attend_expanded(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    log_totals: tl.tensor,
    query_starts: tl.tensor,
    key_starts: tl.tensor,
    num_tokens: tl.int32,
    is_causal: tl.int32,
    strides: tl.tuple,
    SCALE: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    FRONT: tl.constexpr,
    BACK: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    VALUE_ROOM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A key's width need be no power of two, so its FRONT and its BACK are multiplied apart."""
    head, request = tl.program_id(1).to(tl.int64), tl.program_id(2)
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * QUERIES  # the last have the most keys, so they start first
    query_start, key_start = tl.load(query_starts + request), tl.load(key_starts + request)
    num_queries = tl.load(query_starts + request + 1) - query_start
    num_keys = tl.load(key_starts + request + 1) - key_start
    if first < num_queries:
        places = first + tl.arange(0, QUERIES)
        tokens, is_query = (query_start + places).to(tl.int64), places < num_queries
        own = queries + tokens * strides[0] + head * strides[1]
        front = _load(own, is_query, 0, FRONT, KEY_WIDTH)
        if BACK:
            back = _load(own, is_query, FRONT, BACK, KEY_WIDTH)
        num_seen = tl.where(is_causal != 0, places + 1, num_keys)
        top, total = tl.full((QUERIES,), -1e30, tl.float32), tl.zeros((QUERIES,), tl.float32)
        mean = tl.zeros((QUERIES, VALUE_ROOM), tl.float32)
        for at in range(0, tl.minimum(tl.max(num_seen), num_keys), KEYS):
            numbers = at + tl.arange(0, KEYS)
            rows, is_key = (key_start + numbers).to(tl.int64), numbers < num_keys
            key = keys + rows * strides[2] + head * strides[3]
            logits = tl.dot(front, tl.trans(_load(key, is_key, 0, FRONT, KEY_WIDTH)))
            if BACK:
                logits = tl.dot(back, tl.trans(_load(key, is_key, FRONT, BACK, KEY_WIDTH)), logits)
            logits = tl.where(numbers[None, :] < num_seen[:, None], logits * SCALE, float("-inf"))
            new_top = tl.maximum(top, tl.max(logits, axis=1))
            kept, shares = tl.exp(top - new_top), tl.exp(logits - new_top[:, None])
            value = _load(values + rows * strides[4] + head * strides[5], is_key, 0, VALUE_ROOM, VALUE_WIDTH)
            top, total = new_top, total * kept + tl.sum(shares, axis=1)
            mean = tl.dot(shares.to(value.dtype), value, mean * kept[:, None])
        total = tl.maximum(total, 1.0)  # changes it only if there are no keys
        columns = tl.arange(0, VALUE_ROOM)[None, :]
        results = out + (tokens[:, None] * tl.num_programs(1) + head) * VALUE_WIDTH + columns
        tl.store(results, (mean / total[:, None]).to(out.dtype.element_ty), is_query[:, None] & (columns < VALUE_WIDTH))
        tl.store(log_totals + head * num_tokens + tokens, top + tl.log(total), is_query)


def attend_expanded(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, requests: Requests, scale: float, is_causal: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each is [tokens, heads, width]. Also gives the log of each softmax's sum, [heads, tokens], to merge results by.

    If `is_causal`, a request's keys are those of its queries' own tokens.
    """
    (num_tokens, num_heads, key_width), value_width = queries.shape, values.shape[2]
    out = queries.new_empty(num_tokens, num_heads, value_width)
    log_totals = queries.new_empty(num_heads, num_tokens, dtype=torch.float32)
    front = 1 << key_width.bit_length() - 1
    back = max(triton.next_power_of_2(key_width - front), 16) if key_width > front else 0
    tile = NARROW if key_width <= 192 and value_width <= 128 else WIDE
    strides = tuple(stride for each in (queries, keys, values) for stride in each.stride()[:2])
    _attend_expanded[triton.cdiv(requests.most_queries, tile.queries), num_heads, len(requests.query_starts) - 1](
        queries, keys, values, out, log_totals, requests.query_starts, requests.key_starts, num_tokens, int(is_causal),
        strides, scale, key_width, front, back, value_width, triton.next_power_of_2(value_width), tile.queries,
        tile.keys, num_warps=tile.num_warps, num_stages=2,
    )  # fmt: skip
    return out, log_totals
