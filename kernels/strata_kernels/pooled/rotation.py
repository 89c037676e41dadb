"""Rotary positions on the last values of a head, in neighbouring pairs. A table of angles would take 256 MiB."""

import torch
import triton
import triton.language as tl

HEADS = 8  # of one program


@triton.jit
def rotated(x: tl.tensor, position: tl.tensor, frequencies: tl.tensor, PAIRS: tl.constexpr) -> tl.tensor:
    """`x` is float32 [rows, width]."""
    HALF: tl.constexpr = x.shape[1] // 2
    pairs = tl.arange(0, HALF) - (HALF - PAIRS)
    angles = (position.to(tl.float32) * tl.load(frequencies + pairs, pairs >= 0, other=0.0))[None, :]
    cos, sin = tl.cos(angles), tl.sin(angles)
    even, odd = tl.split(tl.reshape(x, (x.shape[0], HALF, 2)))
    return tl.reshape(tl.join(even * cos - odd * sin, odd * cos + even * sin), (x.shape[0], x.shape[1]))


@triton.jit
def normalized(x: tl.tensor, eps: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, axis=1) / x.shape[1] + eps)[:, None]


@triton.jit(do_not_specialize_on_alignment=["positions"])
def _rotate(
    x: tl.tensor,
    positions: tl.tensor,
    frequencies: tl.tensor,
    NUM_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    SIGN: tl.constexpr,
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    token, heads = tl.program_id(0).to(tl.int64), tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    own = x + (token * NUM_HEADS + heads) * WIDTH + tl.arange(0, WIDTH)[None, :]
    values = tl.load(own, heads < NUM_HEADS, other=0.0).to(tl.float32)
    if EPS is not None:
        values = normalized(values, EPS)
    values = rotated(values, SIGN * tl.load(positions + token), frequencies, PAIRS)
    tl.store(own, values.to(x.dtype.element_ty), heads < NUM_HEADS)


def rotate(
    x: torch.Tensor, positions: torch.Tensor, frequencies: torch.Tensor, sign: int = 1, eps: float | None = None
) -> None:
    """In place, on contiguous [tokens, heads, width]. With `eps`, each head first gets an RMS norm with no weight."""
    num_tokens, num_heads, width = x.shape
    heads = min(HEADS, triton.next_power_of_2(num_heads))
    _rotate[num_tokens, triton.cdiv(num_heads, heads)](
        x, positions, frequencies, num_heads, width, len(frequencies), sign, eps, heads
    )
