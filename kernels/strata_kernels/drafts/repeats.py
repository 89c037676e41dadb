"""Drafts that continue a repeat: the tokens that followed the last time that the text ran as it does now."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

MATCHED_TOKENS = 16  # after fewer, fresh code goes on as before only three times in four
COPIED = 2.0  # stands for a copied draft's confidence, which no bar drops
DROPPED = -1  # vLLM's mark for a place with no draft, which its rejection sampler rejects


class Texts(NamedTuple):
    """Every request's tokens, by its slot."""

    tokens: torch.Tensor  # [slots, context]
    lengths: torch.Tensor


@triton.jit(do_not_specialize=["context"], do_not_specialize_on_alignment=["slots", "distances"])
def _continue_repeats(
    drafts: tl.tensor,
    confidences: tl.tensor,
    tokens: tl.tensor,
    lengths: tl.tensor,
    slots: tl.tensor,
    distances: tl.tensor,
    context: tl.int32,
    MOST: tl.constexpr,
    MATCHED: tl.constexpr,
    COPIED: tl.constexpr,
    DROPPED: tl.constexpr,
) -> None:
    request, at = tl.program_id(0), tl.arange(0, MATCHED)
    slot, distance = tl.load(slots + request).to(tl.int64), tl.load(distances + request)
    length = tl.load(lengths + slot)
    end, is_inside = tokens + slot * context + length, (distance > 0) & (distance + MATCHED <= length)
    latest, earlier = tl.load(end - 1 - at, is_inside, other=0), tl.load(end - 1 - at - distance, is_inside, other=1)
    copies = tl.load(end - distance + at % tl.maximum(distance, 1), is_inside & (at < MOST), other=0)
    agrees = (at > 0) | (copies == tl.load(drafts + request * MOST))
    holds = tl.min(((latest == earlier) & agrees).to(tl.int32), axis=0) > 0
    places, is_later = request * MOST + at, (at > 0) & (at < MOST)
    tl.store(drafts + places, tl.where(holds, copies, DROPPED), is_later)
    tl.store(confidences + places, tl.where(holds, COPIED, 0.0), is_later)


def continue_repeats(
    drafts: torch.Tensor, confidences: torch.Tensor, texts: Texts, slots: torch.Tensor, distances: torch.Tensor
) -> None:
    """Fill in each request's `drafts` after the first from `distances` tokens back, or else drop them.

    The distances were found some steps ago. One holds if the last tokens still match, and the first draft as well.
    """
    _continue_repeats[(len(drafts),)](
        drafts, confidences, *texts, slots, distances, texts.tokens.stride(0),
        drafts.shape[1], MATCHED_TOKENS, COPIED, DROPPED, num_warps=1,
    )  # fmt: skip
