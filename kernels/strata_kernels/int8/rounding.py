"""Activations rounded to int8, with a scale for each 32, as in llama.cpp.

A row becomes a *record* for each *step* of 128 columns: 128 codes, four float32 scales, and each unit's sum of codes as
a float32. Columns past the row's end are zero.
"""

import torch
import triton
import triton.language as tl

STEP, RECORD_BYTES = tl.constexpr(128), tl.constexpr(160)
# From 2 ** 23 to twice that, a float32 is an integer, and its bits count as that does. This is the middle.
INTEGER_ZERO, INTEGER_ZERO_BITS = tl.constexpr(1.5 * 2**23), tl.constexpr(0x4B400000)
ROWS = tl.constexpr(32)


@triton.jit(do_not_specialize=["first", "end", "num_columns"])
def _round(
    records: tl.tensor, x: tl.tensor, bounds: tl.tensor, first: tl.int32, end: tl.int32, num_columns: tl.int32
) -> None:
    if bounds is not None:
        first, end = tl.load(bounds + first), tl.load(bounds + end)
    num_steps = tl.cdiv(num_columns, STEP)
    first_row, step = first + tl.program_id(0) // num_steps * ROWS, tl.program_id(0) % num_steps
    if first_row < end:
        rows, unit = first_row.to(tl.int64) + tl.arange(0, 4 * ROWS) // 4, tl.arange(0, 4 * ROWS) % 4
        is_there, within = rows < end, tl.arange(0, 32)[None, :]
        starts = x + 32 * (rows * (num_columns // 32) + 4 * step + unit)
        is_inside = is_there & (STEP * step + 32 * unit < num_columns)
        values = tl.load(starts[:, None] + within, is_inside[:, None], other=0).to(tl.float32)
        scales = tl.maximum(tl.max(tl.abs(values), axis=1), 1e-30) / 127
        shifted = values * (1 / scales)[:, None] + INTEGER_ZERO
        sums = tl.sum(shifted - INTEGER_ZERO, axis=1)
        record = records + (rows * num_steps + step) * RECORD_BYTES
        codes = shifted.to(tl.int32, bitcast=True).to(tl.int8)
        tl.store((record + 32 * unit)[:, None] + within, codes, is_there[:, None])
        floats = (record + STEP).to(tl.pointer_type(tl.float32)) + unit
        tl.store(floats, scales + 0 * sums, is_there)  # a NaN must reach the result, and a maximum drops it
        tl.store(floats + 4, sums, is_there)


def round_rows(x: torch.Tensor, bounds: torch.Tensor | None = None, groups: range | None = None) -> torch.Tensor:
    """The records of a contiguous `x`. With int32 `bounds` of groups of rows, only those of `groups` are written."""
    records = x.new_empty(len(x), triton.cdiv(x.shape[1], STEP.value), RECORD_BYTES.value, dtype=torch.int8)
    taken = range(len(x)) if groups is None else groups
    _round[(triton.cdiv(len(x), ROWS.value) * records.shape[1],)](
        records, x, bounds, taken.start, taken.stop, x.shape[1]
    )
    return records
