"""Decoders of the types with one scale per 32 or 64 weights. `decoders.py` has the contract."""

import struct

import triton
import triton.language as tl
from gguf.quants import IQ4_NL, MXFP4

from strata_kernels.quants.bits import (
    four,
    half_of,
    load_byte,
    load_half,
    load_words,
    look_up_magnitudes,
    look_up_nibbles,
    split_nibbles,
    spread_bits,
)

IQ4_MAGNITUDES = tl.constexpr(struct.unpack("<4I", bytes(map(abs, IQ4_NL.kvalues))))
FP4_TABLE = tl.constexpr(struct.unpack("<4I", bytes(value + 12 for value in MXFP4.kvalues)))


@triton.jit
def q2_0(base: tl.tensor, block: tl.tensor, unit: tl.tensor, grid: tl.tensor) -> tl.tuple:
    # d: f16, qs: 16 bytes
    words = load_words(base, block + 2 + 8 * unit, 2, 2)
    codes = ()
    for i in tl.static_range(8):
        byte = (words[i // 4] >> 8 * (i % 4)) & 255
        halves = (byte * 0x1001) & 0x000F000F
        codes += ((halves * 0x41) & 0x03030303,)
    return codes, four(load_half(base, block)), ()


@triton.jit
def q4_0(base: tl.tensor, block: tl.tensor, unit: tl.tensor, grid: tl.tensor) -> tl.tuple:
    # d: f16, qs: 16 bytes
    return split_nibbles(load_words(base, block + 2, 4, 2)), four(load_half(base, block)), ()


@triton.jit
def q4_1(base: tl.tensor, block: tl.tensor, unit: tl.tensor, grid: tl.tensor) -> tl.tuple:
    # d, m: f16, qs: 16 bytes
    words = load_words(base, block, 5, 4)
    return split_nibbles(words[1:]), four(half_of(words[0])), four(half_of(words[0] >> 16))


@triton.jit
def _with_fifth_bits(words: tl.tuple, fifth: tl.tensor) -> tl.tuple:
    low = split_nibbles(words)
    codes = ()
    for i in tl.static_range(8):
        codes += (low[i] | (spread_bits(fifth >> 4 * i) << 4),)
    return codes


@triton.jit
def q5_0(base: tl.tensor, block: tl.tensor, unit: tl.tensor, grid: tl.tensor) -> tl.tuple:
    # d: f16, qh: 4 bytes, qs: 16
    words = load_words(base, block + 2, 5, 2)
    return _with_fifth_bits(words[1:], words[0]), four(load_half(base, block)), ()


@triton.jit
def q5_1(base: tl.tensor, block: tl.tensor, unit: tl.tensor, grid: tl.tensor) -> tl.tuple:
    # d, m: f16, qh: 4 bytes, qs: 16
    words = load_words(base, block, 6, 8)
    return _with_fifth_bits(words[2:], words[1]), four(half_of(words[0])), four(half_of(words[0] >> 16))


@triton.jit
def q8_0(base: tl.tensor, block: tl.tensor, unit: tl.tensor, grid: tl.tensor) -> tl.tuple:
    # d: f16, qs: 32 signed bytes
    words = load_words(base, block + 2, 8, 2)
    codes = ()
    for i in tl.static_range(8):
        codes += (words[i] ^ 0x80808080,)
    return codes, four(load_half(base, block)), ()


@triton.jit
def iq4_nl(base: tl.tensor, block: tl.tensor, unit: tl.tensor, grid: tl.tensor) -> tl.tuple:
    # d: f16, qs: 16 bytes
    return look_up_magnitudes(load_words(base, block + 2, 4, 2), IQ4_MAGNITUDES), four(load_half(base, block)), ()


@triton.jit
def mxfp4(base: tl.tensor, block: tl.tensor, unit: tl.tensor, grid: tl.tensor) -> tl.tuple:
    # e: 1 byte, qs: 16. The table holds doubled values, so the scale is 2 ** (e - 128).
    exponent = load_byte(base, block)
    scale = tl.where(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23).to(tl.float32, bitcast=True)
    return look_up_nibbles(load_words(base, block + 1, 4, 1), FP4_TABLE), four(scale), ()
