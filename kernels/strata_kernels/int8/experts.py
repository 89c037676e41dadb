"""A long prompt's routed experts, on int8 tensor cores. `experts/compute.py` has the terms, and the 16-bit kernels."""

import torch
import triton
import triton.language as tl

from strata_kernels.experts.activation import activate, load_biases
from strata_kernels.experts.compute import ExpertPass, ExpertShape
from strata_kernels.experts.grouping import PairGroups
from strata_kernels.int8 import product
from strata_kernels.int8.product import TILE, Tile, copied_vectors, multiply_tile, store_neighbours
from strata_kernels.int8.rounding import round_rows
from strata_kernels.matmul.tiles import load_factor, row_bytes
from strata_kernels.matmul.window import threads
from strata_kernels.quants.decoders import format_of, grid_of


@triton.jit(do_not_specialize=["first_expert", "end_expert"])
def _expert_int8(
    out: tl.tensor,
    records: tl.tensor,
    addresses: tl.tensor,
    pairs: tl.tensor,
    pair_bounds: tl.tensor,
    tile_bounds: tl.tensor,
    first_expert: tl.int32,
    end_expert: tl.int32,
    grid: tl.tensor,
    FORMAT: tl.constexpr,
    PROJECTION: tl.constexpr,
    TILE: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Between the two halves, pairs are in the groups' order. Bands take turns between gate and up."""
    MATRICES: tl.constexpr = 1 + PROJECTION.gated
    OWN_ROWS: tl.constexpr = TILE.bands // MATRICES  # neighbours, so that a thread stores them at once
    ROW_BYTES: tl.constexpr = row_bytes(FORMAT, PROJECTION.columns)
    tile = tl.program_id(1) + tl.load(tile_bounds + first_expert)
    if tile >= tl.load(tile_bounds + end_expert):
        return
    every = tl.arange(0, triton.next_power_of_2(PROJECTION.num_experts))
    ends = tl.load(tile_bounds + 1 + every, mask=every < PROJECTION.num_experts, other=1 << 30)
    expert = tl.sum((ends <= tile).to(tl.int32))
    part = (tile - tl.load(tile_bounds + expert)) * PARTS + tl.program_id(0) % PARTS
    start, end = tl.load(pair_bounds + expert) + part * TILE.vectors, tl.load(pair_bounds + expert + 1)
    if start >= end:
        return

    row = (tl.program_id(0) // PARTS * 8 * TILE.warps + threads(TILE) // 4) * OWN_ROWS
    bands, copied, sources = (), copied_vectors(TILE), ()
    for band in tl.static_range(tl.constexpr(TILE.bands)):
        base = tl.load(addresses + band % MATRICES * PROJECTION.num_experts + expert).to(tl.pointer_type(tl.uint8))
        bands += ((base, (tl.minimum(row, PROJECTION.rows - OWN_ROWS) + band // MATRICES) * ROW_BYTES),)
    for i in tl.static_range(len(copied)):
        place = tl.minimum(start + copied[i], end - 1)
        sources += (tl.load(pairs + place) // PROJECTION.pairs_per_input if PROJECTION.gated else place,)
    sums = multiply_tile(bands, records, sources, end - start, PROJECTION.columns, grid, FORMAT, TILE)

    factors, biases = (), ()
    for band in tl.static_range(tl.constexpr(TILE.bands)):
        entry = addresses + band % MATRICES * PROJECTION.num_experts + expert
        if PROJECTION.has_factors:
            factors += (load_factor(entry, FORMAT, PROJECTION),)
        if PROJECTION.has_biases:
            biases += (load_biases(entry, row + band // MATRICES, FORMAT, PROJECTION),)
    for i in tl.static_range(tl.constexpr(TILE.vectors // 4)):
        place, totals, values = start + i // 2 * 8 + threads(TILE) % 4 * 2 + i % 2, (), ()
        for band in tl.static_range(tl.constexpr(TILE.bands)):
            total = sums[2 * (i // 2 * TILE.bands + band) + i % 2]
            if PROJECTION.has_factors:
                total *= factors[band]
            if PROJECTION.has_biases:
                total += biases[band]
            totals += (total,)
        for j in tl.static_range(OWN_ROWS):
            values += (activate(totals[2 * j], totals[2 * j + 1], PROJECTION) if PROJECTION.gated else totals[j],)
        target = place if PROJECTION.gated else tl.load(pairs + tl.minimum(place, end - 1))
        store_neighbours(
            out + target.to(tl.int64) * PROJECTION.rows + row, values, (place < end) & (row < PROJECTION.rows)
        )


def covers(shape: ExpertShape) -> bool:
    return shape.gate == shape.up and product.covers(shape.gate) and product.covers(shape.down)


class Int8Pass(ExpertPass):
    """For 16-bit activations, a shape that it `covers`, and groups whose tiles are whole multiples of its own."""

    def __init__(
        self, shape: ExpertShape, x: torch.Tensor, ids: torch.Tensor, addresses: torch.Tensor, tile: Tile = TILE
    ) -> None:
        super().__init__(shape, x, ids, addresses)
        self._tile, self._rounded_x = tile, round_rows(x)

    def run_range(self, groups: PairGroups, experts: range) -> None:
        tile, parts = self._tile, groups.pairs_per_tile // self._tile.vectors
        most_tiles = self.ids.numel() // groups.pairs_per_tile + len(experts)
        for projection, qtypes, addresses, x, out in self._each_half():
            records = self._rounded_x if projection.gated else round_rows(x, groups.pair_bounds, experts)
            _expert_int8[triton.cdiv(projection.rows * len(qtypes), tile.rows) * parts, most_tiles](
                out, records, addresses, groups.pairs, groups.pair_bounds, groups.tile_bounds, experts.start,
                experts.stop, grid_of(qtypes[0], x.device), format_of(qtypes[0]), projection, tile, parts,
                num_warps=tile.warps, maxnreg=tile.registers,
            )  # fmt: skip
