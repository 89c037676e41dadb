"""Decoders of the IQ1 to IQ3 types, which index a grid of points. `decoders.py` has the contract.

`grid` holds the points as codes: their magnitudes for IQ2 and IQ3, and 8 * (value + 1) for IQ1.
"""

import triton
import triton.language as tl

from strata_kernels.quants.bits import (
    count_bits,
    four,
    half_of,
    is_shared,
    load_byte,
    load_half,
    load_short,
    load_words,
    permute_bytes,
    spread_bits,
)


@triton.jit
def _byte(words: tl.tuple, INDEX: tl.constexpr) -> tl.tensor:
    return permute_bytes(words[INDEX // 4], 0, 0x4440 + INDEX % 4)


@triton.jit
def _four_codes(grid: tl.tensor, index: tl.tensor) -> tl.tensor:
    if is_shared(grid.dtype):
        codes = load_words(grid, 4 * index, 1, 4)[0]
    else:  # typed, so that the address takes one instruction
        codes = tl.load(grid.to(tl.pointer_type(tl.uint32)) + index)
    return codes


@triton.jit
def _eight_codes(grid: tl.tensor, index: tl.tensor) -> tl.tuple:
    if is_shared(grid.dtype):
        codes = load_words(grid, 8 * index, 2, 8)
    else:
        wide = tl.load(grid.to(tl.pointer_type(tl.uint64)) + index)
        codes = wide.to(tl.uint32), (wide >> 32).to(tl.uint32)
    return codes


@triton.jit
def _signed(points: tl.tuple, scales: tl.tuple, signs: tl.tuple, APART: tl.constexpr) -> tl.tuple:
    """A decoder's result. A code is 64 plus its magnitude, or minus it where its bit in the octet's `signs` is set."""
    codes = ()
    for i in tl.static_range(8):
        negative = spread_bits(signs[i // 2] >> 4 * (i % 2))
        codes += ((points[i] ^ 0x40404040 ^ (negative * 127)) + negative,)
    return (points, scales, signs) if APART else (codes, scales, ())


@triton.jit
def _even_signs(bits: tl.tensor) -> tl.tensor:
    """Seven stored signs, and an eighth that makes their count even. Higher bits mean nothing."""
    bits &= 127
    return bits + (count_bits(bits) << 7)


@triton.jit
def _scale_per_16(factor: tl.tensor, nibbles: tl.tensor) -> tl.tuple:
    first = factor * 0.125 * (2 * (nibbles & 15) + 1).to(tl.float32)
    second = factor * 0.125 * (2 * (nibbles >> 4) + 1).to(tl.float32)
    return first, first, second, second


@triton.jit
def iq2_xxs(
    base: tl.tensor, block: tl.tensor, unit: tl.tensor, grid: tl.tensor, APART: tl.constexpr = False
) -> tl.tuple:
    # d: f16, then per unit 4 indices and a word of 4 x 7 signs and a scale
    words = load_words(base, block + 2 + 8 * unit, 2, 2)
    points, signs = (), ()
    for j in tl.static_range(4):
        points += _eight_codes(grid, _byte(words, j))
        signs += (_even_signs(words[1] >> 7 * j),)
    scales = four(load_half(base, block) * 0.125 * (2 * (words[1] >> 28) + 1).to(tl.float32))
    return _signed(points, scales, signs, APART)


@triton.jit
def iq2_xs(
    base: tl.tensor, block: tl.tensor, unit: tl.tensor, grid: tl.tensor, APART: tl.constexpr = False
) -> tl.tuple:
    # d: f16, qs: 32 shorts of a 9-bit index and 7 signs, scales: 8 bytes
    words = load_words(base, block + 2 + 8 * unit, 2, 2)
    points, signs = (), ()
    for j in tl.static_range(4):
        short = words[j // 2] >> 16 * (j % 2)
        points += _eight_codes(grid, short & 511)
        signs += (_even_signs(short >> 9),)
    scales = _scale_per_16(load_half(base, block), load_byte(base, block + 66 + unit))
    return _signed(points, scales, signs, APART)


@triton.jit
def iq2_s(base: tl.tensor, block: tl.tensor, unit: tl.tensor, grid: tl.tensor, APART: tl.constexpr = False) -> tl.tuple:
    # d: f16, qs: 32 bytes, signs: 32, qh: 8, scales: 8
    low = load_words(base, block + 2 + 4 * unit, 1, 2)
    bits = load_words(base, block + 34 + 4 * unit, 1, 2)
    high = load_byte(base, block + 66 + unit)
    points, signs = (), ()
    for j in tl.static_range(4):
        index = _byte(low, j) | (((high >> 2 * j) & 3) << 8)
        points += _eight_codes(grid, index)
        signs += (_byte(bits, j),)
    scales = _scale_per_16(load_half(base, block), load_byte(base, block + 74 + unit))
    return _signed(points, scales, signs, APART)


@triton.jit
def iq3_xxs(
    base: tl.tensor, block: tl.tensor, unit: tl.tensor, grid: tl.tensor, APART: tl.constexpr = False
) -> tl.tuple:
    # d: f16, qs: 64 bytes, then per unit a word of 4 x 7 signs and a scale
    indices = load_words(base, block + 2 + 8 * unit, 2, 2)
    rest = load_words(base, block + 66 + 4 * unit, 1, 2)[0]
    points, signs = (), ()
    for j in tl.static_range(4):
        for i in tl.static_range(2 * j, 2 * j + 2):
            points += (_four_codes(grid, _byte(indices, i)),)
        signs += (_even_signs(rest >> 7 * j),)
    scales = four(load_half(base, block) * 0.25 * (2 * (rest >> 28) + 1).to(tl.float32))
    return _signed(points, scales, signs, APART)


@triton.jit
def iq3_s(base: tl.tensor, block: tl.tensor, unit: tl.tensor, grid: tl.tensor, APART: tl.constexpr = False) -> tl.tuple:
    # d: f16, qs: 64 bytes, qh: 8, signs: 32, scales: 4
    low = load_words(base, block + 2 + 8 * unit, 2, 2)
    high = load_byte(base, block + 66 + unit)
    bits = load_words(base, block + 74 + 4 * unit, 1, 2)
    points, signs = (), ()
    for j in tl.static_range(4):
        for i in tl.static_range(2 * j, 2 * j + 2):
            points += (_four_codes(grid, _byte(low, i) | (((high >> i) & 1) << 8)),)
        signs += (_byte(bits, j),)
    scale = (load_byte(base, block + 106 + unit // 2) >> 4 * (unit % 2)) & 15
    scales = four(load_half(base, block) * (2 * scale + 1).to(tl.float32))
    return _signed(points, scales, signs, APART)


@triton.jit
def _shifted_point(grid: tl.tensor, index: tl.tensor, downwards: tl.tensor) -> tl.tuple:
    """An IQ1 point moved by an eighth, up or down."""
    points = _eight_codes(grid, index)
    shift = ((downwards & 1) ^ 1) * 0x02020202
    return points[0] + shift, points[1] + shift


@triton.jit
def iq1_s(base: tl.tensor, block: tl.tensor, unit: tl.tensor, grid: tl.tensor) -> tl.tuple:
    # d: f16, qs: 32 bytes, qh: 8 shorts of 4 x 3 index bits, a 3-bit scale and the shift's sign
    low = load_words(base, block + 2 + 4 * unit, 1, 2)
    high = load_short(base, block + 34 + 2 * unit)
    codes = ()
    for j in tl.static_range(4):
        codes += _shifted_point(grid, _byte(low, j) | (((high >> 3 * j) & 7) << 8), high >> 15)
    return codes, four(load_half(base, block) * 0.125 * (2 * ((high >> 12) & 7) + 1).to(tl.float32)), ()


@triton.jit
def iq1_m(base: tl.tensor, block: tl.tensor, unit: tl.tensor, grid: tl.tensor) -> tl.tuple:
    # qs: 32 bytes, qh: 32 nibbles of 3 index bits and a sign, scales: 4 shorts of 4 x 3 bits and a nibble of d
    low = load_words(base, block + 4 * unit, 1, 4)
    high = load_short(base, block + 32 + 2 * unit)
    codes = ()
    for j in tl.static_range(4):
        codes += _shifted_point(grid, _byte(low, j) | (((high >> 4 * j) & 7) << 8), high >> (4 * j + 3))
    first, second = load_words(base, block + 48, 2, 8)
    factor = ((first >> 12) & 15) | ((first >> 24) & 0xF0) | ((second >> 4) & 0xF00) | ((second >> 16) & 0xF000)
    scales = tl.where(unit < 4, first, second) >> (16 * (unit // 2 % 2) + 6 * (unit % 2))
    return codes, _scale_per_16(half_of(factor), (scales & 7) | ((scales & 56) << 1)), ()
