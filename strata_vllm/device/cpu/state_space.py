"""Mamba 2 and short convolutions in plain torch, a token at a time. The arguments are those of vLLM's CPU kernels."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from strata_vllm.errors import StrataError


def convolve_next(
    x: Tensor, states: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, slots: Tensor, *_: Any
) -> Tensor:
    """A token of each request. A state is [channels, last inputs]."""
    slots, history = _one_each(slots, x), weight.shape[1] - 1
    window = torch.cat([states[slots, :, :history], x[..., None].to(states.dtype)], dim=-1)
    states[slots, :, :history] = window[..., 1:]
    out = (window.float() * weight.float()).sum(-1) + (0 if bias is None else bias)
    return (functional.silu(out) if activation else out).to(x.dtype)


def scan(
    out: Tensor, states: Tensor, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, gates: None,
    bounds: Tensor, chunk_states: Tensor | None, chunk_bounds: Tensor | None,
) -> None:  # fmt: skip
    """Prompts, each from its state, [heads, values, keys]. `chunk_states` get the state at each chunk's end."""
    chunks = {} if chunk_states is None or chunk_bounds is None else dict(zip(chunk_bounds[1:].tolist(), chunk_states))  # noqa: B905
    for state, (first, end) in zip(states, pairwise(bounds.tolist()), strict=True):
        for t in range(first, end):
            out[t] = _advance(state, x[t], dt[t, :, None], a[:, None, None], b[t], c[t]) + d.view(len(a), -1) * x[t]
            if t + 1 in chunks:
                chunks[t + 1].copy_(state)


def advance_next(
    states: Tensor, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, gates: None, dt_bias: Tensor,
    has_softplus: bool, slots: Tensor, targets: Tensor | None, null_slot: int, out: Tensor, *_: Any,
) -> None:  # fmt: skip
    """A token of each request."""
    dt, slots = dt.float() + dt_bias, _one_each(slots, x)
    dt, targets = functional.softplus(dt) if has_softplus else dt, slots if targets is None else _one_each(targets, x)
    for t, (slot, target) in enumerate(zip(slots.tolist(), targets.tolist(), strict=True)):
        if slot != null_slot:
            state = states[slot].to(torch.float32, copy=True)
            out[t] = _advance(state, x[t], dt[t], a, b[t], c[t]) + d * x[t]
            states[target] = state


def _advance(state: Tensor, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """In place. `b` and `c` have a row for each group of heads."""
    b, c = (each.float().repeat_interleave(len(x) // len(each), dim=0)[:, None] for each in (b, c))
    state.mul_((dt[..., None] * a).exp()).add_((dt * x)[..., None] * b)
    return (state * c).sum(-1)


def _one_each(slots: Tensor, x: Tensor) -> Tensor:
    if slots.numel() != len(x):
        raise StrataError("With no GPU, this model's recurrent layers take no drafts. Leave --speculative-config out.")
    return slots.flatten().long()
