"""Packed rows times rounded vectors. The file's codes are multiplied as they are, and scaled in float32.

In each step, a program copies its vectors' records into shared memory, and decodes its rows there meanwhile. Then each
warp multiplies its own rows by every vector, a unit at a time. `tl.dot` would pass each unit's scales through shared
memory with barriers of their own, so this is written for one thread, as `matmul/window.py` is.

A warp's rows are *bands* of eight. Thread 4g + t decodes unit t of row g of each band, and ends with the sums of those
rows with vectors 2t and 2t + 1 of every eight.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from strata_kernels.int8.instructions import load_fragments, load_two_floats, multiply_codes, start_copy, store_words
from strata_kernels.int8.rounding import INTEGER_ZERO, INTEGER_ZERO_BITS, RECORD_BYTES, STEP
from strata_kernels.matmul.shared_memory import allocate, finish_copies, start_grid
from strata_kernels.matmul.window import threads
from strata_kernels.quants.bits import prefetch, spread_bits
from strata_kernels.quants.decoders import Format, decode, format_of
from strata_kernels.quants.types import QuantType

# In shared memory, a row or a vector has a line of codes and scales: eight lines then lie in different banks. Its
# *extras* lie apart: a row's offsets or the scales of its units' second halves, and a vector's sums.
LINE, EXTRAS = tl.constexpr(144), tl.constexpr(16)
MOST_GRID_BYTES = 8 << 10  # a program may declare 48 KiB
STEPS_AHEAD = tl.constexpr(2)  # by which weights are brought into the L2: a block of 256


class Tile(NamedTuple):
    """Two programs fit a gaming card's SM, so that one multiplies while the other decodes."""

    warps: int = 4
    bands: int = 4  # for each warp
    vectors: int = 128
    run: int = 32  # vectors that are left out together, past the last one
    registers: int = 255

    @property
    def rows(self) -> int:
        return 8 * self.bands * self.warps


TILE = Tile()


def is_possible(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype.itemsize == 2 and torch.cuda.get_device_capability(device)[0] >= 8


def covers(qtype: QuantType) -> bool:
    """Codes must be integers. Records have no sums of 16 for Q2_K's offsets, and IQ1's grid is too large."""
    described = format_of(qtype)
    has_half_offsets = described.has_half_scales and described.middle > 0
    return not (qtype.is_float or qtype.is_fp8 or has_half_offsets or described.grid_bytes > MOST_GRID_BYTES)


@triton.constexpr_function
def _has_extras(format: Format) -> bool:
    return format.has_half_scales or format.middle > 0


@triton.jit
def copied_vectors(TILE: tl.constexpr) -> tl.tuple:
    """The vectors that each thread has a part in copying: several for their codes, and the last for its scales."""
    vectors = ()
    for first in tl.static_range(0, tl.constexpr(TILE.vectors), tl.constexpr(4 * TILE.warps)):
        vectors += (first + threads(TILE) // 8,)
    vectors += (threads(TILE),)
    return vectors


@triton.jit
def multiply_tile(
    bands: tl.tuple,
    records: tl.tensor,
    sources: tl.tuple,
    num_vectors: tl.tensor,
    num_columns: tl.tensor,
    grid: tl.tensor,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """Sum `2 * (bands * i + band) + j` is with vector 8i + 2t + j. Those past `num_vectors` mean nothing.

    A band is a base pointer, and each thread's row as an offset from it. `sources` has the row of `records` for each of
    `copied_vectors`.
    """
    tl.static_assert(TILE.vectors <= 32 * TILE.warps)
    ROWS: tl.constexpr = 8 * TILE.bands * TILE.warps
    thread, num_steps = threads(TILE), (num_columns + STEP - 1) // STEP
    rows = allocate(ROWS * (LINE + EXTRAS * _has_extras(FORMAT)))
    vectors = allocate(TILE.vectors * (LINE + EXTRAS * (FORMAT.middle > 0)))
    own_rows = thread // 32 * 8 * TILE.bands
    weights = rows + own_rows * LINE, rows + ROWS * LINE + own_rows * EXTRAS
    copied, starts = copied_vectors(TILE), ()
    for i in tl.static_range(len(copied)):
        start = sources[i] * num_steps * (RECORD_BYTES // 16) + (thread % 8 if i + 1 < len(copied) else STEP // 16)
        starts += (tl.where(copied[i] < tl.minimum(num_vectors, TILE.vectors), start, -1),)
    zeros = allocate(16) + 0 * thread  # as constants, the assembler would set four registers again for each product
    store_words(zeros + thread % 4 * 4, 0, (INTEGER_ZERO_BITS,))
    shared_grid = start_grid(grid, thread, FORMAT) + finish_copies()
    empty, runs = (), ()
    for _ in tl.static_range(tl.constexpr(TILE.bands * TILE.run // 4)):
        empty += (tl.zeros(thread.shape, tl.float32),)
    for _ in tl.static_range(tl.constexpr(TILE.vectors // TILE.run)):
        runs += (empty,)
    for step in tl.range(num_steps, num_stages=1):
        _start_copies(vectors, records + step * RECORD_BYTES, starts, FORMAT, TILE)
        _decode_step(weights, bands, 4 * step + thread % 4, num_columns // 32, shared_grid, FORMAT, TILE)
        finish_copies()
        for half in tl.range(2, num_stages=1, loop_unroll_factor=1):  # four units' fragments would not fit registers
            fragments, factors = _load_weights(weights, half, FORMAT, TILE)
            operands, updated = (fragments, factors, load_fragments(zeros, 0)), ()
            codes = vectors + thread % 8 * LINE + thread // 8 % 4 * 16 + 64 * half
            line, apart = vectors + thread % 4 * 2 * LINE + 8 * half, vectors + thread % 4 * 2 * EXTRAS + 8 * half
            for i in tl.static_range(len(runs)):
                run = runs[i]
                if num_vectors > i * TILE.run:
                    places = codes + i * TILE.run * LINE, line + i * TILE.run * LINE, apart + i * TILE.run * EXTRAS
                    run = _add_run(run, operands, places, FORMAT, TILE)
                updated += (run,)
            runs = updated
        tl.debug_barrier()  # the next step overwrites the vectors
    sums = ()
    for i in tl.static_range(len(runs)):
        sums += runs[i]
    return sums


@triton.jit
def _part(values: tl.tuple, FIRST: tl.constexpr, COUNT: tl.constexpr) -> tl.tuple:
    part = ()
    for i in tl.static_range(FIRST, FIRST + COUNT):
        part += (values[i],)
    return part


@triton.jit
def _start_copies(
    vectors: tl.tensor, records: tl.tensor, starts: tl.tuple, FORMAT: tl.constexpr, TILE: tl.constexpr
) -> None:
    LAST: tl.constexpr = len(starts) - 1
    thread = threads(TILE)
    for i in tl.static_range(LAST):
        start_copy(vectors + thread // 8 * LINE + thread % 8 * 16, 4 * TILE.warps * i * LINE, records, starts[i])
    start_copy(vectors + thread * LINE, STEP, records, starts[LAST])
    if FORMAT.middle > 0:
        start_copy(vectors + thread * EXTRAS, TILE.vectors * LINE, records + 16, starts[LAST])


@triton.jit
def _decode_step(
    weights: tl.tuple,
    bands: tl.tuple,
    unit: tl.tensor,
    num_units: tl.tensor,
    grid: tl.tensor,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Past the row's end it repeats weights, and the vectors are zero. Every load is asked for before a store."""
    PER_BLOCK: tl.constexpr = FORMAT.block_weights // 32
    ahead, unit, decoded = unit + 4 * STEPS_AHEAD, tl.minimum(unit, num_units - 1).to(tl.uint32), ()
    for band in tl.static_range(tl.constexpr(TILE.bands)):
        base, row = bands[band]
        block = row + unit // PER_BLOCK * FORMAT.block_bytes
        decoded += (decode(base, block, unit % PER_BLOCK, grid, FORMAT, 16, APART=True),)
    g, t = threads(TILE) // 4 % 8, threads(TILE) % 4
    line, extras = weights[0] + g * LINE, weights[1] + g * EXTRAS
    for band in tl.static_range(tl.constexpr(TILE.bands)):
        prefetch(bands[band][0] + (bands[band][1] + ahead * FORMAT.block_bytes // PER_BLOCK), ahead < num_units)
        codes, scales, offsets = _signed_codes(decoded[band], FORMAT), decoded[band][1], decoded[band][2]
        if FORMAT.strided:  # each thread has an octet of every unit, and two have the same scales
            for j in tl.static_range(4):
                store_words(line + 8 * t, 8 * band * LINE + 32 * j, (codes[2 * j], codes[2 * j + 1]))
            store_words(tl.where(t < 2, line + 8 * band * LINE + STEP, extras + 8 * band * EXTRAS), 0, scales)
        else:
            for j in tl.static_range(2):
                store_words(line + 32 * t, 8 * band * LINE + 16 * j, _part(codes, 4 * j, 4))
            store_words(line + 4 * t, 8 * band * LINE + STEP, (scales[0],))
            if _has_extras(FORMAT):
                store_words(extras + 4 * t, 8 * band * EXTRAS, (scales[2] if FORMAT.has_half_scales else offsets[0],))


@triton.jit
def _signed_codes(decoded: tl.tuple, FORMAT: tl.constexpr) -> tl.tuple:
    """Each code less the type's zero, as an int8. No magnitude is zero, so no byte carries into the next."""
    codes = ()
    for i in tl.static_range(8):
        word = decoded[0][i]
        if FORMAT.has_signs:
            negative = spread_bits(decoded[2][i // 2] >> 4 * (i % 2))
            word = (word ^ (negative * 255)) + negative
        elif FORMAT.zero > 0:
            word = (word + 0x01010101 * (128 - FORMAT.zero)) ^ 0x80808080
        codes += (word,)
    return codes


@triton.jit
def _load_weights(weights: tl.tuple, half: tl.tensor, FORMAT: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """For each of two units: every two bands' fragments, and every band's scale, extra, and what cancels the zero."""
    thread = threads(TILE)
    codes = weights[0] + thread % 16 * LINE + thread // 16 % 2 * 16 + 64 * half
    line, apart = weights[0] + thread // 4 % 8 * LINE + 8 * half, weights[1] + thread // 4 % 8 * EXTRAS + 8 * half
    fragments, factors = (), ()
    for i in tl.static_range(tl.constexpr(TILE.bands)):
        fragments += (load_fragments(codes, i // 2 * 16 * LINE + i % 2 * 32),)
    for band in tl.static_range(tl.constexpr(TILE.bands)):
        scales = load_two_floats(line, 8 * band * LINE + STEP)
        extras = load_two_floats(apart, 8 * band * EXTRAS) if _has_extras(FORMAT) else scales
        for unit in tl.static_range(2):
            total = scales[unit] + extras[unit] if FORMAT.has_half_scales else scales[unit]
            factors += ((scales[unit], extras[unit], total * -INTEGER_ZERO),)
    return fragments, factors


@triton.jit
def _add_run(
    sums: tl.tuple, operands: tl.tuple, places: tl.tuple, FORMAT: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """A sum takes two multiply-adds for each unit, or three if the type has extras.

    Conversions to float are slow, so each integer sum starts from the bits of INTEGER_ZERO, and is then a float.
    """
    fragments, factors, zeros = operands
    codes, line, apart = places
    updated = ()
    for first in tl.static_range(0, tl.constexpr(TILE.run), 8):
        x, x_scales, x_sums = load_fragments(codes, first * LINE), (), ()
        for j in tl.static_range(2):
            x_scales += (load_two_floats(line, (first + j) * LINE + STEP),)
            if FORMAT.middle > 0:
                x_sums += (load_two_floats(apart, TILE.vectors * LINE + (first + j) * EXTRAS),)
        for band in tl.static_range(0, tl.constexpr(TILE.bands), 2):
            four = ()
            for i in tl.static_range(4):
                four += (sums[first // 4 * TILE.bands + 2 * band + i],)
            for unit in tl.static_range(2):
                w, added = fragments[band + unit], ()
                if FORMAT.has_half_scales:
                    products = multiply_codes((w[0], w[1]), (x[2 * unit],), zeros)
                    seconds = multiply_codes((w[2], w[3]), (x[2 * unit + 1],), zeros)
                else:
                    products = multiply_codes(w, (x[2 * unit], x[2 * unit + 1]), zeros)
                for i in tl.static_range(4):
                    scale, extra, cancelling = factors[2 * (band + i // 2) + unit]
                    scaled = tl.fma(products[i], scale, cancelling)
                    if FORMAT.has_half_scales:
                        scaled = tl.fma(seconds[i], extra, scaled)
                    elif FORMAT.middle > 0:
                        scaled = tl.fma(x_sums[i % 2][unit], extra, scaled)
                    added += (tl.fma(scaled, x_scales[i % 2][unit], four[i]),)
                four = added
            updated += four
    return updated


@triton.jit
def store_neighbours(target: tl.tensor, values: tl.tuple, is_there: tl.tensor) -> None:
    """One, two or four float32, as the 16-bit floats from `target` on, which is aligned to them all."""
    WIDE: tl.constexpr = tl.uint64 if len(values) == 4 else tl.uint32 if len(values) == 2 else tl.uint16
    packed = tl.zeros(target.shape, WIDE)
    for i in tl.static_range(len(values)):
        packed |= values[i].to(target.dtype.element_ty).to(tl.uint16, bitcast=True).to(WIDE) << 16 * i
    tl.store(target.to(tl.pointer_type(WIDE)), packed, is_there)
