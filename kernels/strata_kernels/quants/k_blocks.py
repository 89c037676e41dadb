"""Decoders of the K types and IQ4_XS: 256 weights with sub-block scales. `decoders.py` has the contract."""

import triton
import triton.language as tl

from strata_kernels.quants.bits import four, half_of, load_byte, load_half, load_short, load_words, look_up_magnitudes
from strata_kernels.quants.small_blocks import IQ4_MAGNITUDES


@triton.jit
def q2_k(base: tl.tensor, block: tl.tensor, unit: tl.tensor, grid: tl.tensor) -> tl.tuple:
    # scales: 16 bytes, qs: 64, d, dmin: f16
    half, part = unit // 4, unit % 4
    words = load_words(base, block + 16 + 32 * half + 8 * part, 2, 4)
    packed = load_words(base, block + 8 * half, 2, 4)
    factors = load_words(base, block + 80, 1, 4)[0]
    codes, scales, offsets = (), (), ()
    for j in tl.static_range(4):
        codes += ((words[0] >> 2 * j) & 0x03030303, (words[1] >> 2 * j) & 0x03030303)
        byte = packed[j // 2] >> (16 * (j % 2) + 8 * (part // 2))
        scales += (half_of(factors) * (byte & 15).to(tl.float32),)
        offsets += (-half_of(factors >> 16) * ((byte >> 4) & 15).to(tl.float32),)
    return codes, scales, offsets


@triton.jit
def q3_k(base: tl.tensor, block: tl.tensor, unit: tl.tensor, grid: tl.tensor) -> tl.tuple:
    # hmask: 32 bytes, qs: 64, scales: 8 of low nibbles and 4 of high bits, d: f16
    half, part = unit // 4, unit % 4
    high = load_words(base, block + 8 * part, 2, 2)
    low = load_words(base, block + 32 + 32 * half + 8 * part, 2, 2)
    packed = load_words(base, block + 96, 3, 2)
    factor = load_half(base, block + 108)
    codes, scales = (), ()
    for j in tl.static_range(4):
        for i in tl.static_range(2):
            codes += (((low[i] >> 2 * j) & 0x03030303) | (((high[i] >> (4 * half + j)) & 0x01010101) << 2),)
        shift = 16 * (j % 2) + 8 * (part // 2) + 4 * half
        scale = ((packed[j // 2] >> shift) & 15) | (((packed[2] >> (shift + 2 * (j // 2))) & 3) << 4)
        scales += (factor * (scale.to(tl.float32) - 32),)
    return codes, scales, ()


@triton.jit
def _scale_and_offset(base: tl.tensor, block: tl.tensor, unit: tl.tensor, WIDEST: tl.constexpr) -> tl.tuple:
    """From the 16 bytes that start a Q4_K or Q5_K block: d, dmin: f16, then eight 6-bit scales and minimums."""
    head = load_words(base, block, 4, WIDEST)
    shift = 8 * (unit % 4)
    scale, minimum, rest = head[1] >> shift, head[2] >> shift, head[3] >> shift
    scale = tl.where(unit < 4, scale & 63, (rest & 15) | ((scale >> 2) & 48))
    minimum = tl.where(unit < 4, minimum & 63, ((rest >> 4) & 15) | ((minimum >> 2) & 48))
    return half_of(head[0]) * scale.to(tl.float32), -half_of(head[0] >> 16) * minimum.to(tl.float32)


@triton.jit
def q4_k(base: tl.tensor, block: tl.tensor, unit: tl.tensor, grid: tl.tensor, WIDEST: tl.constexpr = 8) -> tl.tuple:
    # head: 16 bytes, qs: 128
    scale, offset = _scale_and_offset(base, block, unit, WIDEST)
    words = load_words(base, block + 16 + 32 * (unit // 2), 8, WIDEST)
    codes = ()
    for i in tl.static_range(8):
        codes += ((words[i] >> 4 * (unit % 2)) & 0x0F0F0F0F,)
    return codes, four(scale), four(offset)


@triton.jit
def q5_k(base: tl.tensor, block: tl.tensor, unit: tl.tensor, grid: tl.tensor, WIDEST: tl.constexpr = 8) -> tl.tuple:
    # head: 16 bytes, qh: 32, qs: 128
    scale, offset = _scale_and_offset(base, block, unit, WIDEST)
    high = load_words(base, block + 16, 8, WIDEST)
    low = load_words(base, block + 48 + 32 * (unit // 2), 8, WIDEST)
    codes = ()
    for i in tl.static_range(8):
        codes += (((low[i] >> 4 * (unit % 2)) & 0x0F0F0F0F) | (((high[i] >> unit) & 0x01010101) << 4),)
    return codes, four(scale), four(offset)


@triton.jit
def q6_k(base: tl.tensor, block: tl.tensor, unit: tl.tensor, grid: tl.tensor) -> tl.tuple:
    # ql: 128 bytes, qh: 64, scales: 16 signed, d: f16
    half, part = unit // 4, unit % 4
    low = load_words(base, block + 64 * half + 8 * part, 2, 2)
    low += load_words(base, block + 64 * half + 8 * part + 32, 2, 2)
    high = load_words(base, block + 128 + 32 * half + 8 * part, 2, 2)
    packed = load_words(base, block + 192 + 8 * half, 2, 2)
    factor = load_half(base, block + 208)
    codes, scales = (), ()
    for j in tl.static_range(4):
        for i in tl.static_range(2):
            nibbles = (low[2 * (j % 2) + i] >> 4 * (j // 2)) & 0x0F0F0F0F
            codes += (nibbles | (((high[i] >> 2 * j) & 0x03030303) << 4),)
        scale = packed[j // 2] >> (16 * (j % 2) + 8 * (part // 2))
        scales += (factor * scale.to(tl.int8).to(tl.float32),)
    return codes, scales, ()


@triton.jit
def iq4_xs(base: tl.tensor, block: tl.tensor, unit: tl.tensor, grid: tl.tensor) -> tl.tuple:
    # d: f16, scales_h: 2 bytes, scales_l: 4, qs: 128
    low = (load_byte(base, block + 4 + unit // 2) >> 4 * (unit % 2)) & 15
    high = (load_short(base, block + 2) >> 2 * unit) & 3
    scale = load_half(base, block) * ((low | (high << 4)).to(tl.float32) - 32)
    return look_up_magnitudes(load_words(base, block + 8 + 16 * unit, 4, 8), IQ4_MAGNITUDES), four(scale), ()
