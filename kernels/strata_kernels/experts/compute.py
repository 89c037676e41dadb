"""Routed experts computed from packed blocks, wherever the device can read them.

A *pair* is a token and one of its experts, numbered `token * top_k + choice`. Pairs whose expert id is negative are
padding. `addresses` is int64 [3, experts]: where each expert's gate, up and down matrices lie.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from strata_kernels import cards
from strata_kernels.early_start import early
from strata_kernels.experts.activation import activate, load_biases
from strata_kernels.experts.gating import SWIGLU, Activation
from strata_kernels.experts.grouping import PairGroups
from strata_kernels.experts.window import expert_window
from strata_kernels.matmul.dense import REGISTERS, Tiling, fits_shared_memory, matvec_tiling, warps_along
from strata_kernels.matmul.tiles import expand_tile, load_factor, multiply_rows, units_per_tile
from strata_kernels.matmul.window import ROWS, Split
from strata_kernels.quants.decoders import format_of, grid_of
from strata_kernels.quants.types import QuantType, ending_bytes

# A program for each item lets the card balance its SMs, but even one that finds no item takes a nanosecond to launch.
FEW_PROGRAMS_PER_SM, MOST_PROGRAMS_PER_SM = 8, 96


@dataclass(frozen=True)
class ExpertShape:
    hidden: int
    width: int
    gate: QuantType
    up: QuantType
    down: QuantType
    has_factors: bool = False  # each matrix ends with a float32 that multiplies it
    has_biases: bool = False  # and then with one to add to each row's sum
    activation: Activation = SWIGLU

    @property
    def matrix_bytes(self) -> tuple[int, ...]:
        return tuple(
            qtype.num_bytes(self.hidden * self.width) + ending_bytes(rows, self.has_factors, self.has_biases)
            for qtype, rows in ((self.gate, self.width), (self.up, self.width), (self.down, self.hidden))
        )

    @property
    def num_bytes(self) -> int:
        return sum(self.matrix_bytes)


class _Projection(NamedTuple):
    """Half of an expert, as a kernel is compiled for it: gate and up with the activation, or down."""

    gated: bool
    rows: int
    columns: int
    num_experts: int
    pairs_per_input: int
    has_factors: bool
    has_biases: bool
    activation: Activation


@triton.jit
def _locate(
    addresses: tl.tensor, first_row: tl.tensor, rows: tl.tensor, FORMAT: tl.constexpr, PROJECTION: tl.constexpr
) -> tl.tuple:
    ROW_BYTES: tl.constexpr = PROJECTION.columns // FORMAT.block_weights * FORMAT.block_bytes
    base = (tl.load(addresses) + first_row * ROW_BYTES).to(tl.pointer_type(tl.uint8))
    return base, tl.minimum(rows, PROJECTION.rows - 1 - first_row) * ROW_BYTES


@triton.jit
def _expert_matvec(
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
    TILING: tl.constexpr,
) -> None:
    if tl.program_id(0) >= tl.load(listed):
        return
    expert, first_row = tl.load(listed + 1 + tl.program_id(0)), tl.program_id(1) * TILING.rows
    place, end = tl.load(pair_bounds + expert), tl.load(pair_bounds + expert + 1)
    while place < end:
        pair = tl.load(pairs + place)
        vectors = (x + pair // PROJECTION.pairs_per_input * PROJECTION.columns,)
        base, rows = _locate(addresses + expert, first_row, tl.arange(0, TILING.rows), FORMAT, PROJECTION)
        result = multiply_rows(base, rows, vectors, grid, FORMAT, PROJECTION.columns, TILING)[0]
        if PROJECTION.has_factors:
            result *= load_factor(addresses + expert, FORMAT, PROJECTION)
        if PROJECTION.has_biases:
            result += load_biases(addresses + expert, first_row + tl.arange(0, TILING.rows), FORMAT, PROJECTION)
        if PROJECTION.gated:
            up_entry = addresses + PROJECTION.num_experts + expert
            up_base, up_rows = _locate(up_entry, first_row, tl.arange(0, TILING.rows), UP_FORMAT, PROJECTION)
            up = multiply_rows(up_base, up_rows, vectors, up_grid, UP_FORMAT, PROJECTION.columns, TILING)[0]
            if PROJECTION.has_factors:
                up *= load_factor(up_entry, UP_FORMAT, PROJECTION)
            if PROJECTION.has_biases:
                up += load_biases(up_entry, first_row + tl.arange(0, TILING.rows), UP_FORMAT, PROJECTION)
            result = activate(result, up, PROJECTION)
        at = first_row + tl.arange(0, TILING.rows)
        tl.store(out + pair * PROJECTION.rows + at, result, at < PROJECTION.rows)
        place += 1


@triton.jit(do_not_specialize=["first_expert", "end_expert"])
def _expert_matmul(
    out: tl.tensor,
    x: tl.tensor,
    addresses: tl.tensor,
    pairs: tl.tensor,
    pair_bounds: tl.tensor,
    tile_bounds: tl.tensor,
    first_expert: tl.int32,
    end_expert: tl.int32,
    grid: tl.tensor,
    up_grid: tl.tensor,
    FORMAT: tl.constexpr,
    UP_FORMAT: tl.constexpr,
    PROJECTION: tl.constexpr,
    TILING: tl.constexpr,
    PAIRS: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """A tile of the groups has PARTS times PAIRS pairs, and each part has programs of its own."""
    COLUMNS: tl.constexpr = PROJECTION.columns
    DTYPE: tl.constexpr = x.dtype.element_ty
    first_row, tile = tl.program_id(0) // PARTS * TILING.rows, tl.program_id(1) + tl.load(tile_bounds + first_expert)
    if tile < tl.load(tile_bounds + end_expert):
        every = tl.arange(0, triton.next_power_of_2(PROJECTION.num_experts))
        ends = tl.load(tile_bounds + 1 + every, mask=every < PROJECTION.num_experts, other=1 << 30)
        expert = tl.sum((ends <= tile).to(tl.int32))
        part = (tile - tl.load(tile_bounds + expert)) * PARTS + tl.program_id(0) % PARTS
        start, end = tl.load(pair_bounds + expert) + part * PAIRS, tl.load(pair_bounds + expert + 1)
        if PARTS > 1:  # noqa: SIM102  (known when compiling, unlike the next)
            if start >= end:
                return
        places = start + tl.arange(0, PAIRS)
        input_rows = tl.load(pairs + tl.minimum(places, end - 1)) // PROJECTION.pairs_per_input
        inputs = x + (input_rows.to(tl.int64) * COLUMNS)[None, :]

        base, rows = _locate(addresses + expert, first_row, tl.arange(0, TILING.rows), FORMAT, PROJECTION)
        result = tl.zeros((rows.shape[0], PAIRS), tl.float32)
        if PROJECTION.gated:
            up_base, up_rows = _locate(
                addresses + PROJECTION.num_experts + expert, first_row, tl.arange(0, TILING.rows), UP_FORMAT, PROJECTION
            )
            up = tl.zeros((rows.shape[0], PAIRS), tl.float32)
        for k in range((COLUMNS + 32 * TILING.units - 1) // (32 * TILING.units)):
            columns = 32 * TILING.units * k + tl.arange(0, 32 * TILING.units)[:, None]
            activations = tl.load(inputs + columns, mask=columns < COLUMNS, other=0)
            weights = expand_tile(base, rows, k, grid, FORMAT, COLUMNS, TILING.units, DTYPE)
            result = tl.dot(weights, activations, result)
            if PROJECTION.gated:
                weights = expand_tile(up_base, up_rows, k, up_grid, UP_FORMAT, COLUMNS, TILING.units, DTYPE)
                up = tl.dot(weights, activations, up)
        if PROJECTION.has_factors:
            result *= load_factor(addresses + expert, FORMAT, PROJECTION)
            if PROJECTION.gated:
                up *= load_factor(addresses + PROJECTION.num_experts + expert, UP_FORMAT, PROJECTION)
        if PROJECTION.has_biases:
            own_rows = first_row + tl.arange(0, TILING.rows)[:, None]
            result += load_biases(addresses + expert, own_rows, FORMAT, PROJECTION)
            if PROJECTION.gated:
                up += load_biases(addresses + PROJECTION.num_experts + expert, own_rows, UP_FORMAT, PROJECTION)
        if PROJECTION.gated:
            result = activate(result, up, PROJECTION)
        at = first_row + tl.arange(0, TILING.rows)[:, None]
        pair = tl.load(pairs + places, places < end).to(tl.int64)  # again, so that the loop has their registers
        tl.store(out + pair[None, :] * PROJECTION.rows + at, result, (places[None, :] < end) & (at < PROJECTION.rows))


def is_strided(qtypes: tuple[QuantType, ...]) -> bool:
    """Their units come in fours, and take more registers than the assembler expects."""
    return any(format_of(qtype).strided for qtype in qtypes)


def matmul_tiling(qtypes: tuple[QuantType, ...], num_columns: int, pairs_per_tile: int) -> Tiling:
    """Tiles that fit the 99 KiB of shared memory that gaming cards have."""
    units = min(units_per_tile(qtype, num_columns, 4 if is_strided(qtypes) else 2) for qtype in qtypes)
    return Tiling(rows=64, units=units, warps=8 if is_strided(qtypes) and pairs_per_tile > 32 else 4)


def window_split(qtypes: tuple[QuantType, ...], x: torch.Tensor) -> Split:
    """Four warps or more, unless only fewer have room for their rows in shared memory."""
    along = warps_along(x.shape[1])
    splits = [Split(along * teams, teams) for teams in (4, 2, 1) if along * teams <= max(4, along)]
    fitting = (split._replace(is_shared=True) for split in splits if fits_shared_memory(qtypes, x, split))
    return next(fitting, splits[0]._replace(turns_ahead=1))


class Half(NamedTuple):
    """One launch of a pass."""

    projection: _Projection
    qtypes: tuple[QuantType, ...]
    addresses: torch.Tensor
    x: torch.Tensor
    out: torch.Tensor


class ExpertPass:
    """One layer's experts applied to one batch, a part at a time. Each pair's result lands in `outputs`."""

    def __init__(
        self,
        shape: ExpertShape,
        x: torch.Tensor,
        ids: torch.Tensor,
        addresses: torch.Tensor,
        buffers: tuple[torch.Tensor, torch.Tensor] | None = None,
    ) -> None:
        """`buffers` are [pairs, width] and [pairs, hidden]. Without them, they are allocated."""
        self.ids = ids
        num_experts, top_k = addresses.shape[1], ids.shape[1]
        self._most_experts = min(num_experts, ids.numel())
        middle, self.outputs = buffers or (x.new_empty(ids.numel(), size) for size in (shape.width, shape.hidden))
        endings = shape.has_factors, shape.has_biases
        gated = _Projection(True, shape.width, shape.hidden, num_experts, top_k, *endings, shape.activation)
        down = _Projection(False, shape.hidden, shape.width, num_experts, 1, *endings, SWIGLU)
        self._halves = (
            Half(gated, (shape.gate, shape.up), addresses, x, middle),
            Half(down, (shape.down,), addresses[2], middle, self.outputs),
        )

    def run_decode(self, groups: PairGroups, listed: torch.Tensor, are_few: bool = False) -> None:
        """For a few tokens. `listed` is int32: a count, then the experts whose pairs to compute."""
        gated = self._halves[0]
        decodes_half2 = gated.x.dtype == torch.bfloat16 and not gated.qtypes[0].is_float  # quicker even for one token
        is_window = (len(self.ids) > 1 or decodes_half2) and gated.projection.rows % 8 == 0  # it loads eight at a time
        (self.run_window if is_window else self.run_pairs)(groups, listed, are_few)

    def run_pairs(self, groups: PairGroups, listed: torch.Tensor, are_few: bool = False) -> None:
        """As `run_decode`, a pair at a time."""
        for projection, qtypes, addresses, x, out in self._each_half():
            tiling = min((matvec_tiling(qtype, projection.columns) for qtype in qtypes), key=lambda each: each.units)
            _expert_matvec[self._most_experts, triton.cdiv(projection.rows, tiling.rows)](
                out, x, addresses, listed, groups.pairs, groups.pair_bounds, *_decoding(qtypes, x.device), projection,
                tiling, num_warps=tiling.warps,
            )  # fmt: skip

    def run_window(self, groups: PairGroups, listed: torch.Tensor, are_few: bool = False) -> None:
        """As `run_decode`, on tensor cores."""
        per_sm = FEW_PROGRAMS_PER_SM if are_few else MOST_PROGRAMS_PER_SM
        for projection, qtypes, addresses, x, out in self._each_half():
            split = window_split(qtypes, x)
            item_rows = ROWS.value * split.teams * (1 if projection.gated else 2)
            most_items = self._most_experts * triton.cdiv(projection.rows, item_rows)
            may_spill = is_strided(qtypes) or (qtypes[0].block_weights == 32 and not split.is_shared)
            start = early(x.device, only_the_next=projection.gated)  # or a fetch would find every SM full
            expert_window[(min(most_items, per_sm * cards.card_of(x.device).num_sms),)](
                out, x, addresses, listed, groups.pairs, groups.pair_bounds, *_decoding(qtypes, x.device), projection,
                split, **start, num_warps=split.warps, maxnreg=REGISTERS if may_spill else None,
            )  # fmt: skip

    def run_range(self, groups: PairGroups, experts: range) -> None:
        """For many tokens: compute the pairs of these experts on tensor cores."""
        most_tiles = self.ids.numel() // groups.pairs_per_tile + len(experts)
        for projection, qtypes, addresses, x, out in self._each_half():
            tiling, parts = matmul_tiling(qtypes, projection.columns, groups.pairs_per_tile), 1
            if not projection.gated and groups.pairs_per_tile >= 128 and tiling.warps == 4:
                tiling, parts = tiling._replace(rows=2 * tiling.rows), 2  # as many sums, and less padding
            _expert_matmul[triton.cdiv(projection.rows, tiling.rows) * parts, most_tiles](
                out, x, addresses, groups.pairs, groups.pair_bounds, groups.tile_bounds, experts.start, experts.stop,
                *_decoding(qtypes, x.device), projection, tiling, groups.pairs_per_tile // parts, parts,
                num_warps=tiling.warps, num_stages=2, maxnreg=2 * REGISTERS - 1 if is_strided(qtypes) else None,
            )  # fmt: skip

    def _each_half(self) -> Iterator[Half]:
        return iter(self._halves)


def _decoding(qtypes: tuple[QuantType, ...], device: torch.device) -> tuple:
    return grid_of(qtypes[0], device), grid_of(qtypes[-1], device), format_of(qtypes[0]), format_of(qtypes[-1])
