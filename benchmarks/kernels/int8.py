"""Times long prompts' 16-bit and int8 kernels at Flash-Next's shapes. Needs a GPU, and neither a model nor vLLM."""

import argparse
import multiprocessing
import os
from typing import NamedTuple

import torch

from benchmarks.pack.blocks import pool
from benchmarks.pack.spec import HIDDEN, RANK, TOP_K, WIDE, WIDTH
from strata_kernels.experts.compute import ExpertShape
from strata_kernels.int8 import trials
from strata_kernels.int8.product import TILE, Tile
from strata_kernels.matmul.dense import PackedMatrix
from strata_kernels.quants.types import BY_NAME, QuantType

EXPERTS, EXPERTS_TOKENS, DENSE_TOKENS = 512, (1024, 8192, 32768), (512, 8192)
OTHER_TILES = Tile(run=64), Tile(bands=2, registers=168), Tile(vectors=64, registers=168)


def random_matrices(qtype: QuantType, count: int, num_weights: int) -> torch.Tensor:
    blocks, size = torch.from_numpy(pool(0, qtype.id, 0.02)).flatten().cuda(), count * qtype.num_bytes(num_weights)
    return blocks.repeat(-(-size // len(blocks)))[:size].view(count, -1)


def activations(num_tokens: int, num_columns: int) -> torch.Tensor:
    return trials.activations(num_tokens, num_columns, torch.bfloat16, torch.device("cuda:0"))


class Experts(NamedTuple):
    gate: str
    down: str

    def __str__(self) -> str:
        return f"experts {self.gate} and {self.down}"

    def compare(self, tile: Tile, sizes: tuple[int, ...] = EXPERTS_TOKENS) -> dict[int, trials.Outcome]:
        qtypes = BY_NAME[self.gate], BY_NAME[self.gate], BY_NAME[self.down]
        held = [random_matrices(qtype, EXPERTS, HIDDEN * WIDTH) for qtype in qtypes]
        addresses = torch.tensor([[each.data_ptr() for each in matrices] for matrices in held], device="cuda")
        shape = ExpertShape(HIDDEN, WIDTH, *qtypes)
        return {
            size: trials.compare(trials.of_experts(shape, activations(size, HIDDEN), TOP_K, addresses, EXPERTS, tile))
            for size in sizes
        }


class Dense(NamedTuple):
    name: str
    rows: int
    columns: int

    def __str__(self) -> str:
        return f"dense {self.name} {self.rows}x{self.columns}"

    def compare(self, tile: Tile, sizes: tuple[int, ...] = DENSE_TOKENS) -> dict[int, trials.Outcome]:
        held = random_matrices(BY_NAME[self.name], 1, self.rows * self.columns)
        matrix = PackedMatrix(held.data_ptr(), BY_NAME[self.name], self.rows, self.columns)
        return {size: trials.compare(trials.of_dense(matrix, activations(size, self.columns), tile)) for size in sizes}


SWEPT = Experts("IQ3_XXS", "IQ4_NL"), Experts("IQ2_S", "Q2_0"), Dense("Q6_K", 16384, HIDDEN)
OTHERS = Experts("Q4_K", "Q5_1"), Dense("Q4_K", 16384, HIDDEN), Dense("Q8_0", HIDDEN, 6144), Dense("Q8_0", RANK, WIDE)


def report(case: Experts | Dense, tile: Tile = TILE) -> None:
    outcomes = case.compare(tile)
    times = (
        f"{size} tokens {each.seconds * 1e6:.0f} us in 16 bits, {each.seconds / each.speedup * 1e6:.0f} in int8"
        for size, each in outcomes.items()
    )
    difference = max(each.difference for each in outcomes.values())
    print(f"{case}, tile {tuple(tile)}: {'; '.join(times)}; results differ by {difference:.4f}", flush=True)


def _compile(case: Experts | Dense, tile: Tile) -> None:
    torch.set_num_threads(1)
    case.compare(tile, (128,))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweep", action="store_true", help="also time other tiles than the server's")
    others = OTHER_TILES if parser.parse_args().sweep else ()
    jobs = [(case, tile) for case in SWEPT for tile in (TILE, *others)] + [(case, TILE) for case in OTHERS]
    if others:  # forks compile side by side, before this process opens the card
        with multiprocessing.get_context("fork").Pool(min(len(jobs), len(os.sched_getaffinity(0)))) as forks:
            forks.starmap(_compile, jobs, chunksize=1)
    print(f"{torch.cuda.get_device_name()}. A tile is {', '.join(Tile._fields)}.")
    for job in jobs:
        report(*job)


if __name__ == "__main__":
    main()
