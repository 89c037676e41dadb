"""A packed dense matrix times a long prompt, on int8 tensor cores. Nothing is expanded."""

import torch
import triton
import triton.language as tl

from strata_kernels.int8 import product
from strata_kernels.int8.product import TILE, Tile, copied_vectors, multiply_tile, store_neighbours
from strata_kernels.int8.rounding import RECORD_BYTES, STEP, round_rows
from strata_kernels.matmul.dense import PackedMatrix
from strata_kernels.matmul.window import threads
from strata_kernels.quants.decoders import format_of, grid_of

NEIGHBOURS = tl.constexpr(8)  # programs with the same rows, so that a small L2 serves both weights and vectors


@triton.jit(
    do_not_specialize=["address", "num_rows", "num_columns", "num_tokens", "out_stride"],
    do_not_specialize_on_alignment=["out"],
)
def _dense_int8(
    out: tl.tensor,
    records: tl.tensor,
    address: tl.int64,
    num_rows: tl.int32,
    num_columns: tl.int32,
    num_tokens: tl.int32,
    out_stride: tl.int32,
    grid: tl.tensor,
    FORMAT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    first_token = (tl.program_id(2) * NEIGHBOURS + tl.program_id(0)) * TILE.vectors
    if first_token >= num_tokens:
        return
    first_row, num_tokens = tl.program_id(1) * 8 * TILE.bands * TILE.warps, num_tokens - first_token
    row_bytes, row = num_columns // FORMAT.block_weights * FORMAT.block_bytes, threads(TILE) // 4 * TILE.bands
    base, bands = (address + first_row.to(tl.int64) * row_bytes).to(tl.pointer_type(tl.uint8)), ()
    for band in tl.static_range(tl.constexpr(TILE.bands)):
        bands += ((base, (tl.minimum(row, num_rows - first_row - TILE.bands) + band) * row_bytes),)
    records += first_token.to(tl.int64) * tl.cdiv(num_columns, STEP) * RECORD_BYTES
    sums = multiply_tile(bands, records, copied_vectors(TILE), num_tokens, num_columns, grid, FORMAT, TILE)

    out += first_token.to(tl.int64) * out_stride + first_row
    for i in tl.static_range(tl.constexpr(TILE.vectors // 4)):
        token, values = i // 2 * 8 + threads(TILE) % 4 * 2 + i % 2, ()
        for band in tl.static_range(tl.constexpr(TILE.bands)):
            values += (sums[2 * (i // 2 * TILE.bands + band) + i % 2],)
        store_neighbours(out + (token * out_stride + row), values, (token < num_tokens) & (first_row + row < num_rows))


def covers(matrix: PackedMatrix) -> bool:
    return product.covers(matrix.qtype) and matrix.num_rows % TILE.bands == 0


def can_fill(out: torch.Tensor) -> bool:
    """A thread stores four 16-bit floats at once."""
    return out.element_size() == 2 and out.data_ptr() % 8 == 0 and out.stride(0) % 4 == 0


def linear(matrix: PackedMatrix, x: torch.Tensor, out: torch.Tensor, tile: Tile = TILE) -> None:
    """As `matmul.dense.linear`, for a matrix that it `covers` and an `out` that it `can_fill`."""
    num_groups = triton.cdiv(len(x), NEIGHBOURS.value * tile.vectors)
    _dense_int8[NEIGHBOURS.value, triton.cdiv(matrix.num_rows, tile.rows), num_groups](
        out, round_rows(x), matrix.address, matrix.num_rows, matrix.num_columns, len(x), out.stride(0),
        grid_of(matrix.qtype, x.device), format_of(matrix.qtype), tile,
        num_warps=tile.warps, maxnreg=tile.registers,
    )  # fmt: skip
