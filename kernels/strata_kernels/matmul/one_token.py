"""A tall packed matrix times one vector. Each thread takes several rows, which share its loads of the vector.

As in `window.py`, every tensor is a column with an element for each thread.
"""

import triton
import triton.language as tl

from strata_kernels.matmul.spans import is_left_out
from strata_kernels.matmul.tiles import add_unit_product, load_unit
from strata_kernels.quants.decoders import decode

ROW_THREADS = tl.constexpr(16)  # that work along one row, a unit each


@triton.jit(do_not_specialize=["address", "num_rows"], do_not_specialize_on_alignment=["out"])
def multiply_token(
    out: tl.tensor,
    x: tl.tensor,
    address: tl.int64,
    num_rows: tl.int32,
    spans: tl.tensor,
    grid: tl.tensor,
    FORMAT: tl.constexpr,
    COLUMNS: tl.constexpr,
    TEAMS: tl.constexpr,
    TEAM_ROWS: tl.constexpr,
) -> None:
    """A team is ROW_THREADS threads. Rows are whole turns of a team long."""
    ROW_BYTES: tl.constexpr = COLUMNS // FORMAT.block_weights * FORMAT.block_bytes
    PER_BLOCK: tl.constexpr = FORMAT.block_weights // 32
    first_row, thread = tl.program_id(0) * TEAMS * TEAM_ROWS, tl.arange(0, TEAMS * ROW_THREADS)[:, None]
    if spans is not None:  # noqa: SIM102 (it is known when compiling)
        if is_left_out(spans, first_row):
            return
    base = (address + first_row.to(tl.int64) * ROW_BYTES).to(tl.pointer_type(tl.uint8))
    starts, sums = (), ()
    for r in tl.static_range(TEAM_ROWS):
        starts += (tl.minimum(r * TEAMS + thread // ROW_THREADS, num_rows - 1 - first_row) * ROW_BYTES,)
        sums += (tl.zeros(thread.shape, tl.float32),)
    for turn in tl.range(COLUMNS // (32 * ROW_THREADS), num_stages=1):
        unit = turn * ROW_THREADS + thread % ROW_THREADS
        octets, updated = load_unit(x, unit, FORMAT, 16), ()
        for r in tl.static_range(TEAM_ROWS):
            block = starts[r] + unit // PER_BLOCK * FORMAT.block_bytes
            decoded = decode(base, block, unit % PER_BLOCK, grid, FORMAT, 16)
            updated += (add_unit_product(sums[r], decoded, octets, FORMAT),)
        sums = updated
    for r in tl.static_range(TEAM_ROWS):
        rows = first_row + r * TEAMS + tl.arange(0, TEAMS)
        tl.store(out + rows, tl.sum(sums[r].reshape(TEAMS, ROW_THREADS), axis=1), rows < num_rows)
