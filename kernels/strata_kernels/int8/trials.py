"""The same work on 16-bit and on int8 tensor cores, to time on the card that will do it."""

import statistics
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from strata_kernels.experts.compute import ExpertPass, ExpertShape
from strata_kernels.experts.grouping import group_pairs
from strata_kernels.int8 import dense as int8_dense
from strata_kernels.int8.experts import Int8Pass
from strata_kernels.int8.product import TILE, Tile
from strata_kernels.matmul import dense

ROUNDS, COMPARED_ROWS = 5, 256
HEAD_START_CYCLES = 1_000_000  # for the host, so that its launches are not timed
CLEARLY_FASTER, MOST_DIFFERENCE = 1.15, 0.05  # rounding moves a result by about 0.01

Trial = Callable[[bool], torch.Tensor]  # with int8 or without


class Outcome(NamedTuple):
    seconds: float  # in 16 bits
    speedup: float
    difference: float  # between the results, as a share of their size

    @property
    def agrees(self) -> bool:
        return self.difference <= MOST_DIFFERENCE

    @property
    def favours_int8(self) -> bool:
        return self.agrees and self.speedup >= CLEARLY_FASTER


def activations(num_tokens: int, num_columns: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    generator = torch.Generator(device).manual_seed(0)
    return torch.randn(num_tokens, num_columns, dtype=dtype, device=device, generator=generator)


def of_experts(
    shape: ExpertShape, x: torch.Tensor, top_k: int, addresses: torch.Tensor, num_busy: int, tile: Tile = TILE
) -> Trial:
    """The first `num_busy` experts have from no pairs to twice the mean, as routing is uneven."""
    shares = np.random.default_rng(0).random((len(x), top_k))
    ids = torch.from_numpy((num_busy * np.sqrt(shares)).astype(np.int32)).to(x.device)
    groups = group_pairs(ids, addresses.shape[1], pairs_per_tile=128)

    def run(is_int8: bool) -> torch.Tensor:
        work = Int8Pass(shape, x, ids, addresses, tile) if is_int8 else ExpertPass(shape, x, ids, addresses)
        work.run_range(groups, range(num_busy))
        return work.outputs

    return run


def of_dense(matrix: dense.PackedMatrix, x: torch.Tensor, tile: Tile = TILE) -> Trial:
    def run(is_int8: bool) -> torch.Tensor:
        out = x.new_empty(len(x), matrix.num_rows)
        if is_int8:
            int8_dense.linear(matrix, x, out, tile)
        else:
            dense.linear(matrix, x, out)
        return out

    return run


def compare(trial: Trial) -> Outcome:
    """The two take turns, so that a change of the card's clock, or another program's turn, spoils only one round."""
    wide, narrow = (_some_rows(trial(is_int8)) for is_int8 in (False, True))
    difference = float((narrow - wide).norm() / wide.norm().clamp_min(1e-30))
    rounds = [(_seconds(trial, False), _seconds(trial, True)) for _ in range(ROUNDS)]
    return Outcome(min(each[0] for each in rounds), statistics.median(a / b for a, b in rounds), difference)


def _some_rows(result: torch.Tensor) -> torch.Tensor:
    return result[:: len(result) // COMPARED_ROWS | 1].float()


def _seconds(trial: Trial, is_int8: bool) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(HEAD_START_CYCLES)
    start.record()
    trial(is_int8)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3
