"""Four residual streams, mixed for each token by a matrix whose rows and columns Sinkhorn's iteration makes sum to 1.

One projection of the streams gives 4 weights by which a branch reads them, 4 by which it writes, and 16 of that matrix.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

STREAMS = tl.constexpr(4)
OUTPUTS = tl.constexpr(32)  # of the projection, padded. The last place holds the sum of squares.
TOKENS, COLUMNS = 16, 128  # of one program that projects


class Mixer(NamedTuple):
    """All float32. With only 4 rows, and one scale, it only reads."""

    projection: torch.Tensor  # [24, 4 * hidden]
    scales: torch.Tensor
    biases: torch.Tensor
    norm_eps: float
    eps: float
    num_rounds: int = 0


class Pending(NamedTuple):
    """A branch's output that has yet to be written to the streams."""

    output: torch.Tensor  # [tokens, hidden]
    writes: torch.Tensor  # float32 [tokens, 4]
    mixing: torch.Tensor  # float32 [tokens, from, to]


@triton.jit(do_not_specialize=["num_tokens"])
def _write_and_project(
    written: tl.tensor,
    sums: tl.tensor,
    streams: tl.tensor,
    output: tl.tensor,
    writes: tl.tensor,
    mixing: tl.tensor,
    projection: tl.tensor,
    num_tokens: tl.int32,
    HIDDEN: tl.constexpr,
    NUM_OUTPUTS: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tokens = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    columns, outputs = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, OUTPUTS)[None, :]
    is_there, own = tokens < num_tokens, tokens * STREAMS * HIDDEN + columns[None, :]
    projected, squares = tl.zeros((TOKENS, OUTPUTS), tl.float32), tl.zeros((TOKENS,), tl.float32)
    for stream in range(STREAMS):
        if output is not None:
            x = tl.load(output + tokens * HIDDEN + columns[None, :], is_there, other=0.0).to(tl.float32)
            x *= tl.load(writes + tokens * STREAMS + stream, is_there, other=0.0)
            for source in tl.static_range(STREAMS):
                share = tl.load(mixing + (tokens * STREAMS + source) * STREAMS + stream, is_there, other=0.0)
                x += share * tl.load(streams + own + source * HIDDEN, is_there, other=0.0).to(tl.float32)
            tl.store(written + own + stream * HIDDEN, x.to(written.dtype.element_ty), is_there)
        else:
            x = tl.load(streams + own + stream * HIDDEN, is_there, other=0.0).to(tl.float32)
        if projection is not None:
            places = (outputs * STREAMS + stream) * HIDDEN + columns[:, None]
            weights = tl.load(projection + places, outputs < NUM_OUTPUTS, other=0.0)
            projected = tl.dot(x, weights, projected, input_precision="ieee")
            squares += tl.sum(x * x, axis=1)
    if projection is not None:
        part = (tokens * (HIDDEN // COLUMNS) + tl.program_id(1)) * OUTPUTS + outputs
        tl.store(sums + part, tl.where(outputs == OUTPUTS - 1, squares[:, None], projected), is_there)


@triton.jit
def _summed(parts: tl.tensor, is_part: tl.tensor, first: tl.constexpr, count: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.load(parts + first + tl.arange(0, count)[None, :], is_part, other=0.0), axis=0)


@triton.jit
def _read(
    branch_input: tl.tensor,
    writes: tl.tensor,
    mixing: tl.tensor,
    streams: tl.tensor,
    sums: tl.tensor,
    scales: tl.tensor,
    biases: tl.tensor,
    norm: tl.tensor,
    HIDDEN: tl.constexpr,
    NUM_PARTS: tl.constexpr,
    NORM_EPS: tl.constexpr,
    EPS: tl.constexpr,
    ROUNDS: tl.constexpr,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, four, numbers = tl.program_id(0).to(tl.int64), tl.arange(0, STREAMS), tl.arange(0, PARTS)[:, None]
    parts, is_part = sums + (token * NUM_PARTS + numbers) * OUTPUTS, numbers < NUM_PARTS
    unit = tl.rsqrt(tl.sum(tl.load(parts + OUTPUTS - 1, is_part, other=0.0)) / (STREAMS * HIDDEN) + NORM_EPS)
    reads = _summed(parts, is_part, 0, STREAMS) * unit * tl.load(scales) + tl.load(biases + four)
    reads = 1 / (1 + tl.exp(-reads)) + EPS
    columns = tl.arange(0, COLUMNS)
    own = streams + (token * STREAMS + four[:, None]) * HIDDEN + columns[None, :]
    x = tl.sum(tl.load(own, columns[None, :] < HIDDEN, other=0.0).to(tl.float32) * reads[:, None], axis=0)
    if norm is not None:
        x *= tl.rsqrt(tl.sum(x * x) / HIDDEN + NORM_EPS) * tl.load(norm + columns, columns < HIDDEN, other=0.0)
    tl.store(branch_input + token * HIDDEN + columns, x.to(branch_input.dtype.element_ty), columns < HIDDEN)
    if ROUNDS > 0:
        gates = _summed(parts, is_part, STREAMS, STREAMS) * unit * tl.load(scales + 1)
        tl.store(writes + token * STREAMS + four, 2 / (1 + tl.exp(-gates - tl.load(biases + STREAMS + four))))
        logits = _summed(parts, is_part, 2 * STREAMS, STREAMS * STREAMS) * unit * tl.load(scales + 2)
        logits = tl.reshape(
            logits + tl.load(biases + 2 * STREAMS + tl.arange(0, STREAMS * STREAMS)), (STREAMS, STREAMS)
        )
        shares = tl.exp(logits - tl.max(logits, axis=1)[:, None])
        shares = shares / tl.sum(shares, axis=1)[:, None] + EPS
        shares /= tl.sum(shares, axis=0)[None, :] + EPS
        for _ in range(ROUNDS - 1):
            shares /= tl.sum(shares, axis=1)[:, None] + EPS
            shares /= tl.sum(shares, axis=0)[None, :] + EPS
        tl.store(mixing + (token * STREAMS + four[:, None]) * STREAMS + four[None, :], shares)


def write(streams: torch.Tensor, pending: Pending) -> torch.Tensor:
    """The streams, [tokens, 4, hidden], after the branch."""
    return _advance(streams, pending, None, None)


def write_and_read(
    streams: torch.Tensor, pending: Pending | None, mixer: Mixer, norm: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """The streams after `pending`, the next branch's `writes` and `mixing`, and its input after an RMS norm."""
    num_tokens, _, hidden = streams.shape
    sums = mixer.projection.new_empty(num_tokens, hidden // COLUMNS, OUTPUTS.value)
    streams = _advance(streams, pending, mixer.projection, sums)
    branch_input = streams.new_empty(num_tokens, hidden)
    writes, mixing = sums.new_empty(num_tokens, 4), sums.new_empty(num_tokens, 4, 4)
    _read[(num_tokens,)](
        branch_input, writes, mixing, streams, sums, mixer.scales, mixer.biases, norm, hidden, sums.shape[1],
        mixer.norm_eps, mixer.eps, mixer.num_rounds, triton.next_power_of_2(sums.shape[1]),
        triton.next_power_of_2(hidden), num_warps=8,
    )  # fmt: skip
    return streams, writes, mixing, branch_input


def _advance(
    streams: torch.Tensor, pending: Pending | None, projection: torch.Tensor | None, sums: torch.Tensor | None
) -> torch.Tensor:
    streams, (num_tokens, _, hidden) = streams.contiguous(), streams.shape
    written = torch.empty_like(streams) if pending else streams
    _write_and_project[triton.cdiv(num_tokens, TOKENS), hidden // COLUMNS](
        written, sums, streams, *([each.contiguous() for each in pending] if pending else [None] * 3), projection,
        num_tokens, hidden, 0 if projection is None else len(projection), TOKENS, COLUMNS, num_stages=1,
    )  # fmt: skip
    return written
