"""Accepting drafts for as long as they equal the model's own draws."""

import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize_on_alignment=["inputs", "first_rows"])
def _accept(
    drawn: tl.tensor,
    inputs: tl.tensor,
    first_rows: tl.tensor,
    tokens: tl.tensor,
    counts: tl.tensor,
    WINDOW: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    request, at = tl.program_id(0), tl.arange(0, BLOCK)
    first = tl.load(first_rows + request)
    num_rows = tl.load(first_rows + request + 1) - first
    draws = tl.load(drawn + first + at, at < num_rows, other=0)
    drafts = tl.load(inputs + first + at + 1, at + 1 < num_rows, other=-1)
    tl.store(tokens + request * WINDOW + at, draws, at < WINDOW)
    tl.store(counts + request, tl.min(tl.where(draws == drafts, BLOCK, at), axis=0) + 1)


def accept_drafts(
    drawn: torch.Tensor, inputs: torch.Tensor, first_rows: torch.Tensor, most_drafts: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each request's draws, [requests, most_drafts + 1], and how many stand: up to the first that no draft foresaw.

    Request r has the rows from `first_rows[r]` up to `first_rows[r + 1]`. Its `inputs` are its last token and then its
    drafts, with -1 for none. `drawn` is the token that the model chose after each input.
    """
    num_requests, window = len(first_rows) - 1, most_drafts + 1
    tokens, counts = drawn.new_empty(num_requests, window), drawn.new_empty(num_requests, dtype=torch.int32)
    _accept[(num_requests,)](
        drawn, inputs, first_rows, tokens, counts, window, triton.next_power_of_2(window), num_warps=1
    )
    return tokens, counts
