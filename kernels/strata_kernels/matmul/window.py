"""Packed rows times a window of vectors, on tensor cores, with each weight decoded once and kept in its register.

`tl.dot` would pass the decoded weights through shared memory, which costs more than decoding them. So this is written
for one thread: every tensor is a column with an element for each. Thread 4g + t of a warp decodes a unit of row g of
both halves, and loads the same columns of vector g. The instruction sums over t, so any columns will do.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from strata_kernels.matmul.half2 import decode_half2, pack_half2
from strata_kernels.matmul.tiles import load_octet, octet_column
from strata_kernels.quants.bits import INTERPRETED, load_words

ROWS = VECTORS = tl.constexpr(8)  # of a half, and of a group of vectors


class Split(NamedTuple):
    """The warps of a program take turns along the same rows."""

    warps: int
    prefetches: bool = False  # each turn's weights into the L2, a turn ahead
    is_shared: bool = False  # the caller copies the rows into shared memory first


@triton.jit
def for_threads(values: tl.tensor, WARPS: tl.constexpr) -> tl.tensor:
    """Give thread 4g + t of every warp the value g of eight."""
    return tl.broadcast_to(values[None, :, None], (WARPS, 8, 4)).reshape(32 * WARPS, 1)


@triton.jit
def eighth_of_thread(WARPS: tl.constexpr) -> tl.tensor:
    """As `for_threads` of 0 to 7."""
    return tl.arange(0, 32 * WARPS)[:, None] // 4 % 8


@triton.jit
def multiply_window(
    halves: tl.tuple,
    vectors: tl.tuple,
    grid: tl.tensor,
    lower_grid: tl.tensor,
    FORMATS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPLIT: tl.constexpr,
) -> tl.tuple:
    """Float32 [ROWS, VECTORS] for each group of `vectors` and each half, in that order.

    A half is a base pointer, and each thread's row as an offset from it. A group is each thread's vector.
    """
    DTYPE: tl.constexpr = vectors[0].dtype.element_ty
    UNITS: tl.constexpr = 4 * SPLIT.warps
    thread = tl.arange(0, 32 * SPLIT.warps)[:, None]
    first_unit = thread // 32 * 4 + thread % 4
    if SPLIT.prefetches:
        _prefetch(halves, first_unit, FORMATS, COLUMNS)
    sums = ()
    for _ in tl.static_range(4 * len(vectors)):
        sums += (tl.zeros(thread.shape, tl.float32),)
    for turn in tl.range((COLUMNS + 32 * UNITS - 1) // (32 * UNITS), num_stages=1):
        unit = turn * UNITS + first_unit
        if SPLIT.prefetches:
            _prefetch(halves, unit + UNITS, FORMATS, COLUMNS)
        if FORMATS[0].strided == FORMATS[1].strided:
            upper = _weights(halves[0], unit, grid, FORMATS[0], COLUMNS, UNITS, DTYPE)
            lower = _weights(halves[1], unit, lower_grid, FORMATS[1], COLUMNS, UNITS, DTYPE)
            sums = _add_products(sums, upper, lower, vectors, unit, FORMATS[0].strided, COLUMNS, UNITS)
        else:  # their units cover different columns
            none = _zeros(thread)
            upper = _weights(halves[0], unit, grid, FORMATS[0], COLUMNS, UNITS, DTYPE)
            sums = _add_products(sums, upper, none, vectors, unit, FORMATS[0].strided, COLUMNS, UNITS)
            lower = _weights(halves[1], unit, lower_grid, FORMATS[1], COLUMNS, UNITS, DTYPE)
            sums = _add_products(sums, none, lower, vectors, unit, FORMATS[1].strided, COLUMNS, UNITS)
    results = ()
    for i in tl.static_range(2 * len(vectors)):
        results += (tl.sum(tl.join(sums[2 * i], sums[2 * i + 1]).reshape(SPLIT.warps, ROWS, VECTORS), axis=0),)
    return results


@triton.jit
def _prefetch(halves: tl.tuple, unit: tl.tensor, FORMATS: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    """A warp decodes one half before it loads the other, so each turn would wait twice for the card's memory."""
    if not INTERPRETED:
        for i in tl.static_range(2):
            at = halves[i][1] + 32 * unit * FORMATS[i].block_bytes // FORMATS[i].block_weights
            tl.inline_asm_elementwise(
                "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }", "=r,l,r",
                [(halves[i][0] + at).to(tl.int64), (32 * unit < COLUMNS).to(tl.int32)], tl.int32, is_pure=False, pack=1,
            )  # fmt: skip


@triton.jit
def _zeros(like: tl.tensor) -> tl.tuple:
    words = ()
    for _ in tl.static_range(16):
        words += (tl.zeros(like.shape, tl.uint32),)
    return words


@triton.jit
def _weights(
    half: tl.tuple,
    unit: tl.tensor,
    grid: tl.tensor,
    FORMAT: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNITS: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tuple:
    """A unit as 16 words of two weights. Past the row's end it repeats weights, and the vectors are zero."""
    if FORMAT.block_weights == 1:
        row, values = (half[0] + half[1]).to(tl.pointer_type(_float_type(FORMAT.name))), ()
        for j in tl.static_range(4):
            values += load_octet(row, tl.minimum(32 * unit + 8 * j, COLUMNS - 8), 8)
        words = pack_half2(values, DTYPE)
    else:
        PER_BLOCK: tl.constexpr = FORMAT.block_weights // 32
        if COLUMNS % (32 * UNITS):
            unit = tl.minimum(unit, COLUMNS // 32 - 1)
        block = half[1] + unit // PER_BLOCK * FORMAT.block_bytes
        words = decode_half2(half[0], block, unit % PER_BLOCK, grid, FORMAT, DTYPE)
    return words


@triton.constexpr_function
def _float_type(name: str) -> tl.dtype:
    return {"F32": tl.float32, "F16": tl.float16, "BF16": tl.bfloat16}[name]


@triton.jit
def _add_products(
    sums: tl.tuple,
    upper: tl.tuple,
    lower: tl.tuple,
    vectors: tl.tuple,
    unit: tl.tensor,
    STRIDED: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNITS: tl.constexpr,
) -> tl.tuple:
    updated = ()
    for v in tl.static_range(len(vectors)):
        tile = sums[4 * v], sums[4 * v + 1], sums[4 * v + 2], sums[4 * v + 3]
        for j in tl.static_range(4):
            at = octet_column(unit, j, STRIDED)
            inside = tl.minimum(at, COLUMNS - 8) if COLUMNS % (32 * UNITS) else at
            x = load_words(vectors[v].to(tl.pointer_type(tl.uint8)), 2 * inside, 4, 16)
            for i in tl.static_range(4):
                half2 = tl.where(at < COLUMNS, x[i], 0) if COLUMNS % (32 * UNITS) else x[i]
                tile = _mma(upper[4 * j + i], lower[4 * j + i], half2, tile, vectors[v].dtype.element_ty)
        updated += tile
    return updated


@triton.constexpr_function
def _instruction(is_half: bool) -> str:
    """The shape that Turing has too."""
    kind = "f16" if is_half else "bf16"
    return (
        f"mma.sync.aligned.m16n8k8.row.col.f32.{kind}.{kind}.f32 {{$0,$1,$2,$3}}, {{$4,$5}}, {{$6}}, {{$7,$8,$9,$10}};"
    )


@triton.jit
def _mma(upper: tl.tensor, lower: tl.tensor, x: tl.tensor, tile: tl.tuple, DTYPE: tl.constexpr) -> tl.tuple:
    """Thread 4g + t holds the sums of row g with vectors 2t and 2t + 1: of the upper half, and then of the lower."""
    if INTERPRETED:
        added = _interpret_mma(upper, x, DTYPE) + _interpret_mma(lower, x, DTYPE)
        tile = tile[0] + added[0], tile[1] + added[1], tile[2] + added[2], tile[3] + added[3]
    else:
        tile = tl.inline_asm_elementwise(
            _instruction(tl.float16 == DTYPE), "=f,=f,=f,=f,r,r,r,f,f,f,f",
            [upper, lower, x, tile[0], tile[1], tile[2], tile[3]], (tl.float32, tl.float32, tl.float32, tl.float32),
            is_pure=False, pack=1,
        )  # fmt: skip
    return tile


@triton.jit
def _interpret_mma(weights: tl.tensor, x: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    WARPS: tl.constexpr = x.shape[0] // 32
    halves = tl.join(tl.join(weights, x).to(tl.uint16), (tl.join(weights, x) >> 16).to(tl.uint16))
    rows, vectors = halves.to(DTYPE, bitcast=True).to(tl.float32).permute(0, 1, 3, 2).reshape(WARPS, 8, 8, 2).split()
    return tl.sum(rows[:, :, None, :] * vectors[:, None, :, :], axis=3).reshape(32 * WARPS, 1, 2).split()
