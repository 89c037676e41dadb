"""Half of each listed expert, for the few tokens of a decode step. Each block is decoded once for up to eight."""

import triton
import triton.language as tl

from strata_kernels.early_start import wait_for_inputs
from strata_kernels.experts.activation import activate, load_biases
from strata_kernels.matmul.shared_memory import allocate, finish_copies, start_copy, start_grid
from strata_kernels.matmul.tiles import load_factor, row_bytes
from strata_kernels.matmul.window import (
    ROWS,
    VECTORS,
    multiply_window,
    prefetch_first_turns,
    row_of_thread,
    threads,
    vector_of_thread,
)


@triton.jit
def expert_window(
    out: tl.tensor,
    x: tl.tensor,
    addresses: tl.tensor,
    listed: tl.tensor,
    pairs: tl.tensor,
    pair_bounds: tl.tensor,
    grid: tl.tensor,
    up_grid: tl.tensor,
    FORMAT: tl.constexpr,
    UP_FORMAT: tl.constexpr,
    PROJECTION: tl.constexpr,
    SPLIT: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """An item is a run of one expert's rows. Programs take the items in turn, since only the card knows their number.

    The halves are the same rows of gate and up, or else two runs of down's rows.
    """
    FORMATS: tl.constexpr = (FORMAT, UP_FORMAT)
    COLUMNS: tl.constexpr = PROJECTION.columns
    MATRICES: tl.constexpr = 1 + PROJECTION.gated
    HALF_ROWS: tl.constexpr = ROWS * SPLIT.teams
    ITEM_ROWS: tl.constexpr = 2 * HALF_ROWS // MATRICES
    ITEMS: tl.constexpr = (PROJECTION.rows + ITEM_ROWS - 1) // ITEM_ROWS
    wait_for_inputs(EARLY)
    item, end, thread = tl.program_id(0), tl.load(listed) * ITEMS, threads(SPLIT)
    if item >= end:
        return
    grids, rooms = (grid, up_grid), ()
    if SPLIT.is_shared:
        shared_grid = start_grid(grid, thread, FORMAT)
        grids = shared_grid, shared_grid if UP_FORMAT.name == FORMAT.name else start_grid(up_grid, thread, UP_FORMAT)
        room = allocate(HALF_ROWS * (row_bytes(FORMAT, COLUMNS) + row_bytes(UP_FORMAT, COLUMNS)))
        rooms = room, room + HALF_ROWS * row_bytes(FORMAT, COLUMNS)
    while item < end:
        expert, first_row = tl.load(listed + 1 + item // ITEMS), item % ITEMS * ITEM_ROWS
        first, last = tl.load(pair_bounds + expert), tl.load(pair_bounds + expert + 1)
        rows_left, bases = -first_row + PROJECTION.rows, ()
        for i in tl.static_range(MATRICES):
            address = tl.load(addresses + i * PROJECTION.num_experts + expert)
            bases += ((address + first_row * row_bytes(FORMATS[i], COLUMNS)).to(tl.pointer_type(tl.uint8)),)
        if SPLIT.is_shared:
            for i in tl.static_range(MATRICES):
                bytes_left = rows_left * row_bytes(FORMATS[i], COLUMNS)
                start_copy(rooms[i], bases[i], bytes_left, thread, ITEM_ROWS * row_bytes(FORMATS[i], COLUMNS))
        factors = ()
        if PROJECTION.has_factors:
            for i in tl.static_range(MATRICES):
                factors += (load_factor(addresses + i * PROJECTION.num_experts + expert, FORMATS[i], PROJECTION),)
        while first < last:
            own, places = first + vector_of_thread(SPLIT), first + tl.arange(0, VECTORS)[None, :]
            inputs = tl.load(pairs + own, own < last, other=0) // PROJECTION.pairs_per_input
            targets = out + tl.load(pairs + places, places < last, other=0) * PROJECTION.rows + first_row
            zero, halves = finish_copies() if SPLIT.is_shared else 0, ()
            for i in tl.static_range(2):
                rows = tl.minimum(row_of_thread(SPLIT) + i // MATRICES * HALF_ROWS, rows_left - 1)
                base = rooms[i % MATRICES] + zero if SPLIT.is_shared else bases[i % MATRICES]
                halves += ((base, rows * row_bytes(FORMATS[i], COLUMNS)),)
            prefetch_first_turns(halves, FORMATS, COLUMNS, SPLIT)
            sums = multiply_window(
                halves, ((x + inputs * COLUMNS, own < last),),
                (grids[0] + zero, grids[1] + zero) if SPLIT.is_shared else grids, FORMATS, COLUMNS, SPLIT,
            )  # fmt: skip
            if PROJECTION.has_factors:
                sums = sums[0] * factors[0], sums[1] * factors[MATRICES - 1]
            if PROJECTION.has_biases:
                biased = ()
                for i in tl.static_range(2):
                    entry = addresses + i % MATRICES * PROJECTION.num_experts + expert
                    own_rows = first_row + i // MATRICES * HALF_ROWS + tl.arange(0, HALF_ROWS)[:, None]
                    biased += (sums[i] + load_biases(entry, own_rows, FORMATS[i], PROJECTION),)
                sums = biased
            for i in tl.static_range(2 // MATRICES):
                at = tl.arange(0, HALF_ROWS)[:, None] + i * HALF_ROWS
                result = activate(sums[0], sums[1], PROJECTION) if PROJECTION.gated else sums[i]
                tl.store(targets + at, result, (places < last) & (at < rows_left))
            first += VECTORS
        if SPLIT.is_shared:
            tl.debug_barrier()  # the next copy overwrites these rows
        item += tl.num_programs(0)
