"""Carrying a helper's pairs to it and their sums back, through mapped host memory.

Each program has a token, and moves its row only if the helper has one of its pairs.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

LARGEST_HALF = tl.constexpr(65504.0)
RECEIVING_WARPS = tl.constexpr(8)


class Buffers(NamedTuple):
    """Mapped host memory. Each has a row for a token."""

    ids: torch.Tensor  # int32: -1 where the pair is not the helper's
    slots: torch.Tensor  # int32
    weights: torch.Tensor  # float32
    x: torch.Tensor  # in the helper's type
    sums: torch.Tensor  # float32


class Batch(NamedTuple):
    """The helper's own copy of some of the dispatched tokens."""

    ids: torch.Tensor
    weights: torch.Tensor
    x: torch.Tensor
    addresses: torch.Tensor  # int64 [3, experts]


@triton.jit
def _post(
    buffers: Buffers,
    x: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    taken_slots: tl.tensor,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    token, choices = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(TOP_K))
    pairs, is_pair = token * TOP_K + choices, choices < TOP_K
    experts = tl.load(ids + pairs, is_pair, other=-1)
    tl.store(buffers.ids + pairs, experts, is_pair)
    if tl.max(experts) >= 0:
        tl.store(buffers.slots + pairs, tl.load(taken_slots + experts, experts >= 0, other=0), is_pair)
        tl.store(buffers.weights + pairs, tl.load(weights + pairs, is_pair), is_pair)
        at = tl.arange(0, triton.next_power_of_2(HIDDEN))
        row = tl.load(x + token * HIDDEN + at, at < HIDDEN)
        if x.dtype.element_ty != buffers.x.dtype.element_ty:
            row = tl.minimum(tl.maximum(row.to(tl.float32), -LARGEST_HALF), LARGEST_HALF)
        tl.store(buffers.x + token * HIDDEN + at, row, at < HIDDEN)


@triton.jit(do_not_specialize=["first_token", "first_slot"])
def _receive(
    buffers: Buffers,
    batch: Batch,
    first_token: tl.int32,
    first_slot: tl.int64,
    MATRIX_BYTES: tl.constexpr,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
) -> None:
    # An element for every thread, or Triton would have each warp read the same pairs over the link.
    token, choices = tl.program_id(0).to(tl.int64), tl.arange(0, 32 * RECEIVING_WARPS)
    pairs, is_pair = token * TOP_K + choices, choices < TOP_K
    posted = first_token * TOP_K + pairs
    experts = tl.load(buffers.ids + posted, is_pair, other=-1, volatile=True)
    tl.store(batch.ids + pairs, experts, is_pair)
    if tl.max(experts) >= 0:
        at = tl.arange(0, triton.next_power_of_2(HIDDEN))
        row = tl.load(buffers.x + (first_token + token) * HIDDEN + at, at < HIDDEN, volatile=True)
        weights = tl.load(buffers.weights + posted, is_pair, volatile=True)
        slots = tl.load(buffers.slots + posted, is_pair, other=0, volatile=True)
        tl.store(batch.x + token * HIDDEN + at, row, at < HIDDEN)
        tl.store(batch.weights + pairs, weights, is_pair)
        address = first_slot + slots.to(tl.int64) * (MATRIX_BYTES[0] + MATRIX_BYTES[1] + MATRIX_BYTES[2])
        for matrix in tl.static_range(3):  # tokens that share an expert write the same
            tl.store(batch.addresses + matrix * EXPERTS + experts, address, experts >= 0)
            address += MATRIX_BYTES[matrix]


@triton.jit(do_not_specialize=["first_token"])
def _send(
    sums: tl.tensor,
    outputs: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    first_token: tl.int32,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total, highest = tl.zeros((BLOCK,), tl.float32), tl.cast(-1, tl.int32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        expert = tl.load(ids + pair)
        output = tl.load(outputs + pair * HIDDEN + at, (expert >= 0) & (at < HIDDEN), other=0)
        total += output.to(tl.float32) * tl.load(weights + pair, expert >= 0, other=0)
        highest = tl.maximum(highest, expert)
    tl.store(sums + (first_token + token) * HIDDEN + at, total, (highest >= 0) & (at < HIDDEN))


def post(
    buffers: Buffers, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, taken_slots: torch.Tensor
) -> None:
    """On the stage, which converts `x` to the helper's type."""
    _post[(len(x),)](buffers, x, ids, weights, taken_slots, x.shape[1], ids.shape[1], num_warps=8)


def receive(buffers: Buffers, batch: Batch, first_token: int, first_slot: int, matrix_bytes: tuple[int, ...]) -> None:
    """On the helper. `first_slot` is the address of the pool that the slots are in."""
    _receive[(len(batch.x),)](
        buffers, batch, first_token, first_slot, matrix_bytes, batch.x.shape[1], batch.ids.shape[1],
        batch.addresses.shape[1], num_warps=RECEIVING_WARPS.value,
    )  # fmt: skip


def send(buffers: Buffers, batch: Batch, first_token: int, outputs: torch.Tensor) -> None:
    """On the helper: each token's weighted sum of its pairs' `outputs`."""
    (num_tokens, top_k), hidden = batch.ids.shape, outputs.shape[1]
    _send[num_tokens, triton.cdiv(hidden, 512)](
        buffers.sums, outputs, batch.ids, batch.weights, first_token, hidden, top_k, 512, num_warps=4
    )
