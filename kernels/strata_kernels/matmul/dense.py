"""Packed dense matrices on the GPU: gathering rows as floats, and multiplying by activations."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from strata_kernels import cards
from strata_kernels.early_start import early, wait_for_inputs
from strata_kernels.matmul.one_token import ROW_THREADS, multiply_token
from strata_kernels.matmul.shared_memory import allocate, finish_copies, start_copy, start_grid
from strata_kernels.matmul.spans import is_left_out
from strata_kernels.matmul.tiles import expand_tile, multiply_rows, row_bytes, units_per_tile
from strata_kernels.matmul.window import (
    ROWS,
    VECTORS,
    Split,
    multiply_window,
    prefetch_first_turns,
    row_of_thread,
    threads,
    vector_of_thread,
)
from strata_kernels.quants.decoders import format_of, grid_of
from strata_kernels.quants.types import QuantType

MAX_MATVEC_TOKENS, MAX_WINDOW_TOKENS = 16, 64  # beyond these, expanding the weights once for cuBLAS costs less
MOST_GROUPS = 2  # of vectors, in one program
TALL_ROWS_PER_SM, HEAD_ROWS_PER_SM = 96, 768  # with fewer, threads that take several rows would leave the card idle
EXPANDED_BYTES = 48 << 20  # the most that is held expanded at a time
SHARING_PER_SM = 4  # programs, so that some compute while others wait for their rows
MOST_SHARED_BYTES, CUDAS_SHARED_BYTES = 48 << 10, 1 << 10  # CUDA's limit for a program, and what it adds
REGISTERS = 128  # left to itself, the assembler takes few, and waits for each load in turn
SUMS_BYTES = 512  # for each warp


@dataclass(frozen=True)
class PackedMatrix:
    """Consecutive packed rows that the device can read: in its own memory, or in pinned host memory."""

    address: int  # a multiple of 16
    qtype: QuantType
    num_rows: int
    num_columns: int

    @property
    def num_bytes(self) -> int:
        return self.qtype.num_bytes(self.num_rows * self.num_columns)


class Tiling(NamedTuple):
    rows: int
    units: int
    warps: int
    unroll: int = 1


def matvec_tiling(qtype: QuantType, num_columns: int) -> Tiling:
    """A unit to a thread, in small programs: these kernels are short, and latency counts as much as bandwidth."""
    if qtype.is_float:
        return Tiling(rows=8, units=16, warps=4)
    units = units_per_tile(qtype, num_columns, 64)
    return Tiling(rows=max(4, 64 // units), units=units, warps=max(2, units // 16))


def warps_along(num_columns: int, num_turns: int = 5) -> int:
    """About that many turns for each."""
    return min(8, triton.next_power_of_2(triton.cdiv(num_columns, num_turns * 128)))


def fits_shared_memory(qtypes: tuple[QuantType, ...], x: torch.Tensor, split: Split) -> bool:
    """Whether a window's rows and grids fit in shared memory. Turing, which has no bfloat16, cannot copy them there."""
    halves = qtypes[0], qtypes[-1]
    if x.dtype != torch.bfloat16 or any(qtype.is_float for qtype in halves):
        return False
    num_bytes = sum(split.teams * ROWS.value * qtype.num_bytes(x.shape[1]) for qtype in halves)
    num_bytes += sum(format_of(qtype).grid_bytes for qtype in set(halves))
    num_bytes += CUDAS_SHARED_BYTES + split.warps * SUMS_BYTES
    return num_bytes <= min(MOST_SHARED_BYTES, cards.card_of(x.device).shared_bytes // SHARING_PER_SM)


@triton.jit(do_not_specialize=["address", "first_row", "num_rows"])
def _expand_rows(
    out: tl.tensor,
    address: tl.int64,
    indices: tl.tensor,
    first_row: tl.int32,
    num_rows: tl.int32,
    grid: tl.tensor,
    FORMAT: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    places = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    rows = tl.minimum(places, num_rows - 1) + first_row
    if indices is not None:
        rows = tl.load(indices + rows)
    rows *= COLUMNS // FORMAT.block_weights * FORMAT.block_bytes
    base, tile = address.to(tl.int64).to(tl.pointer_type(tl.uint8)), tl.program_id(1)
    weights = expand_tile(base, rows, tile, grid, FORMAT, COLUMNS, UNITS, out.dtype.element_ty)
    columns = 32 * UNITS * tile + tl.arange(0, 32 * UNITS)[None, :]
    tl.store(out + places[:, None] * COLUMNS + columns, weights, (places[:, None] < num_rows) & (columns < COLUMNS))


def expand_rows(matrix: PackedMatrix, out: torch.Tensor, indices: torch.Tensor | None = None, first: int = 0) -> None:
    """Fill `out` [rows, columns] with the rows that int64 `indices` name, or with consecutive rows from `first`."""
    units = units_per_tile(matrix.qtype, matrix.num_columns, 16)
    rows = 128 // units
    _expand_rows[triton.cdiv(len(out), rows), triton.cdiv(matrix.num_columns, 32 * units)](
        out, matrix.address, indices, first, len(out), grid_of(matrix.qtype, out.device),
        format_of(matrix.qtype), matrix.num_columns, rows, units,
    )  # fmt: skip


@triton.jit(
    do_not_specialize=["address", "num_rows", "num_tokens", "out_stride"], do_not_specialize_on_alignment=["out"]
)
def _dense_matvec(
    out: tl.tensor,
    x: tl.tensor,
    address: tl.int64,
    num_rows: tl.int32,
    num_tokens: tl.int32,
    out_stride: tl.int32,
    spans: tl.tensor,
    grid: tl.tensor,
    FORMAT: tl.constexpr,
    COLUMNS: tl.constexpr,
    TOKENS: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    ROW_BYTES: tl.constexpr = COLUMNS // FORMAT.block_weights * FORMAT.block_bytes
    # Programs that share rows are neighbours, so that all but one find them in the L2.
    num_groups = tl.cdiv(num_tokens, TOKENS) if TOKENS == 4 else 1
    first_token, first_row = tl.program_id(0) % num_groups * TOKENS, tl.program_id(0) // num_groups * TILING.rows
    if spans is not None:  # noqa: SIM102 (it is known when compiling)
        if is_left_out(spans, first_row):
            return
    base = (address + first_row.to(tl.int64) * ROW_BYTES).to(tl.pointer_type(tl.uint8))
    rows = tl.arange(0, TILING.rows)
    vectors = ()
    for t in tl.static_range(TOKENS):
        vectors += (x + tl.minimum(first_token + t, num_tokens - 1) * COLUMNS,)
    offsets = tl.minimum(rows, num_rows - 1 - first_row) * ROW_BYTES
    sums = multiply_rows(base, offsets, vectors, grid, FORMAT, COLUMNS, TILING)
    for t in tl.static_range(TOKENS):
        inside = (first_row + rows < num_rows) & (first_token + t < num_tokens)
        tl.store(out + (first_token + t) * out_stride + first_row + rows, sums[t], inside)


def matvec(matrix: PackedMatrix, x: torch.Tensor, out: torch.Tensor, spans: torch.Tensor | None = None) -> None:
    """`out = x @ matrix.T` straight from the blocks, for a few tokens."""
    tokens = len(x) if len(x) <= 2 else 4
    tiling = matvec_tiling(matrix.qtype, matrix.num_columns)
    if tokens == 1:  # a row's tiles are unrolled, so that their loads overlap
        tiling = tiling._replace(unroll=min(5, triton.cdiv(matrix.num_columns, 32 * tiling.units)))
    else:  # two rows share each thread's activations
        tiling = tiling._replace(rows=max(8, tiling.rows))
    _dense_matvec[(triton.cdiv(len(x), tokens) * triton.cdiv(matrix.num_rows, tiling.rows),)](
        out, x, matrix.address, matrix.num_rows, len(x), out.stride(0), spans, grid_of(matrix.qtype, x.device),
        format_of(matrix.qtype), matrix.num_columns, tokens, tiling, num_warps=tiling.warps,
    )  # fmt: skip


def tall_matvec(matrix: PackedMatrix, x: torch.Tensor, out: torch.Tensor, spans: torch.Tensor | None = None) -> None:
    """As `matvec`, for what `suits_tall_matvec`."""
    warps, team_rows = (1, 6) if matrix.num_rows >= HEAD_ROWS_PER_SM * cards.card_of(x.device).num_sms else (2, 2)
    teams = 32 * warps // ROW_THREADS.value
    multiply_token[(triton.cdiv(matrix.num_rows, teams * team_rows),)](
        out, x, matrix.address, matrix.num_rows, spans, grid_of(matrix.qtype, x.device), format_of(matrix.qtype),
        matrix.num_columns, teams, team_rows, num_warps=warps,
    )  # fmt: skip


@triton.jit(
    do_not_specialize=["address", "num_rows", "num_tokens", "out_stride"], do_not_specialize_on_alignment=["out"]
)
def _dense_window(
    out: tl.tensor,
    x: tl.tensor,
    address: tl.int64,
    num_rows: tl.int32,
    num_tokens: tl.int32,
    out_stride: tl.int32,
    spans: tl.tensor,
    grid: tl.tensor,
    FORMAT: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUPS: tl.constexpr,
    SPLIT: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    ROW_BYTES: tl.constexpr = row_bytes(FORMAT, COLUMNS)
    OWN_ROWS: tl.constexpr = 2 * ROWS
    num_passes = tl.cdiv(num_tokens, GROUPS * VECTORS) if GROUPS > 1 else 1  # neighbours, as in `_dense_matvec`
    first_token, first_row = tl.program_id(0) % num_passes * GROUPS * VECTORS, tl.program_id(0) // num_passes * OWN_ROWS
    if spans is not None:
        wait_for_inputs(EARLY)
        if is_left_out(spans, first_row):
            return
    base, thread = (address + first_row.to(tl.int64) * ROW_BYTES).to(tl.pointer_type(tl.uint8)), threads(SPLIT)
    if SPLIT.is_shared:
        room, shared_grid = allocate(OWN_ROWS * ROW_BYTES), start_grid(grid, thread, FORMAT)
        start_copy(room, base, tl.minimum(num_rows - first_row, OWN_ROWS) * ROW_BYTES, thread, OWN_ROWS * ROW_BYTES)
        zero = finish_copies()
        base, grid = room + zero, shared_grid + zero
    halves, vectors = (), ()
    for half in tl.static_range(2):
        halves += ((base, tl.minimum(row_of_thread(SPLIT) + half * ROWS, num_rows - 1 - first_row) * ROW_BYTES),)
    prefetch_first_turns(halves, (FORMAT, FORMAT), COLUMNS, SPLIT)
    wait_for_inputs(EARLY)
    for group in tl.static_range(GROUPS):
        token = first_token + group * VECTORS + vector_of_thread(SPLIT)
        vectors += ((x + token * COLUMNS, token < num_tokens),)
    sums = multiply_window(halves, vectors, (grid, grid), (FORMAT, FORMAT), COLUMNS, SPLIT)
    for i in tl.static_range(2 * GROUPS):
        rows = first_row + i % 2 * ROWS + tl.arange(0, ROWS)[:, None]
        tokens = first_token + i // 2 * VECTORS + tl.arange(0, VECTORS)[None, :]
        tl.store(out + tokens * out_stride + rows, sums[i], (rows < num_rows) & (tokens < num_tokens))


def window_split(matrix: PackedMatrix, x: torch.Tensor) -> Split:
    card = cards.card_of(x.device)
    leaves_card_idle = matrix.num_rows <= 2 * card.num_sms * 2 * ROWS.value
    split = Split(warps_along(matrix.num_columns, 3 if leaves_card_idle else 5))
    if fits_shared_memory((matrix.qtype,), x, split):
        return split._replace(is_shared=True)
    return prefetching(split, matrix, matrix.num_columns, card)


def prefetching(split: Split, matrix: PackedMatrix, num_columns: int, card: cards.Card) -> Split:
    """Programs ask for all their `num_columns` at once, unless the L2 would drop some before their use."""
    num_turns = triton.cdiv(num_columns, 128 * split.warps // split.teams)
    return split._replace(turns_ahead=num_turns if 2 * matrix.num_bytes <= card.l2_bytes else 1)


def window(matrix: PackedMatrix, x: torch.Tensor, out: torch.Tensor, spans: torch.Tensor | None = None) -> None:
    """`out = x @ matrix.T` on tensor cores, for a window of 16-bit tokens. Each block is read and decoded once."""
    split, groups = window_split(matrix, x), min(MOST_GROUPS, triton.cdiv(len(x), VECTORS.value))
    num_programs = triton.cdiv(matrix.num_rows, 2 * ROWS.value)
    _dense_window[(num_programs * triton.cdiv(len(x), groups * VECTORS.value),)](
        out, x, matrix.address, matrix.num_rows, len(x), out.stride(0), spans, grid_of(matrix.qtype, x.device),
        format_of(matrix.qtype), matrix.num_columns, groups, split, **early(x.device), num_warps=split.warps,
        maxnreg=REGISTERS if split.warps <= 4 and not (split.is_shared or matrix.qtype.is_float) else None,
    )  # fmt: skip


@triton.jit
def _reorder(
    out: tl.tensor, x: tl.tensor, order: tl.tensor, COLUMNS: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr
) -> None:
    row, at = tl.program_id(0).to(tl.int64) * COLUMNS, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sources = tl.load(order + at, at < COLUMNS, other=0)
    wait_for_inputs(EARLY)
    tl.store(out + row + at, tl.load(x + row + sources), at < COLUMNS)


def reorder_columns(x: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    """`x[:, order]`, for a permutation. For a few rows, torch's own kernel takes as long as a small product."""
    out = torch.empty_like(x)
    _reorder[len(x), triton.cdiv(len(order), 256)](out, x, order, len(order), 256, **early(x.device))
    return out


def as_input(x: torch.Tensor) -> torch.Tensor:
    """Contiguous, and aligned for the kernels' wide loads. One token's columns of a wider tensor are only the first."""
    return x.clone(memory_format=torch.contiguous_format) if x.storage_offset() * x.itemsize % 16 else x.contiguous()


def suits_window(x: torch.Tensor) -> bool:
    """Tensor cores would round float32."""
    return 1 < len(x) <= MAX_WINDOW_TOKENS and x.element_size() == 2


def suits_tall_matvec(matrix: PackedMatrix, x: torch.Tensor) -> bool:
    """Weights of a byte or more already go at the speed of memory."""
    is_tall = len(x) == 1 and matrix.num_rows >= TALL_ROWS_PER_SM * cards.card_of(x.device).num_sms
    is_small = matrix.qtype.block_bytes < matrix.qtype.block_weights
    return is_tall and is_small and matrix.num_columns % (32 * ROW_THREADS.value) == 0


def linear(matrix: PackedMatrix, x: torch.Tensor, out: torch.Tensor, spans: torch.Tensor | None = None) -> None:
    """`out = x @ matrix.T`. `x` is from `as_input`; `out` may be some columns of a wider tensor.

    With a mask of `spans`, a few tokens' outputs for the other rows are left as they are.
    """
    if suits_window(x):
        return window(matrix, x, out, spans)
    if suits_tall_matvec(matrix, x):
        return tall_matvec(matrix, x, out, spans)
    if len(x) <= MAX_MATVEC_TOKENS:
        return matvec(matrix, x, out, spans)
    rows_at_once = max(128, EXPANDED_BYTES // (matrix.num_columns * x.element_size()) // 128 * 128)
    for first in range(0, matrix.num_rows, rows_at_once):
        weights = x.new_empty(min(rows_at_once, matrix.num_rows - first), matrix.num_columns)
        expand_rows(matrix, weights, first=first)
        torch.mm(x, weights.T, out=out[:, first : first + len(weights)])
