"""Replay a trace from --strata-trace, a token at a time, and compare eviction policies by their misses."""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.eviction import policies
from strata_kernels.cache.lookup import BONUS_STEPS, HALF_LIFE_STEPS
from strata_vllm.errors import StrataError
from strata_vllm.experts.trace import read_trace

WARM_UP = 1 / 6  # of the trace, which fills the caches and is not counted


def replay(ids: np.ndarray, num_experts: int, sizes: list[int]) -> dict[str, list[float]]:
    """Each policy's misses per token and layer, for each number of slots. `ids` is [tokens, layers, top_k]."""
    _, num_layers, top_k = ids.shape
    keys = (ids + num_experts * np.arange(num_layers)[:, None]).reshape(-1, top_k)
    first = int(len(ids) * WARM_UP) * num_layers

    def ours(size: int) -> np.ndarray:
        bonus = BONUS_STEPS.value * size / num_layers / top_k
        return policies.strata_ranks(keys, num_layers, HALF_LIFE_STEPS.value, bonus)

    lru, belady = policies.lru_ranks(keys), policies.belady_ranks(keys)
    misses = {
        "best fixed set": [policies.best_fixed_misses(keys, size, first) for size in sizes],
        "LRU": [policies.count_misses(keys, lru, size, first) for size in sizes],
        "Strata": [policies.count_misses(keys, ours(size), size, first) for size in sizes],
        "Belady": [policies.count_misses(keys, belady, size, first) for size in sizes],
    }
    return {name: [count / (len(keys) - first) for count in counts] for name, counts in misses.items()}


def plot(sizes: list[int], misses: dict[str, list[float]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, values in misses.items():
        axes.plot(sizes, values, marker="o", label=name)
    axes.set(xlabel="slots", ylabel="misses per token and layer", ylim=0)
    axes.set_title(title, parse_math=False)
    axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--slots", type=int, nargs="+", help="default: from 6%% to 60%% of the model's experts")
    parser.add_argument("--plot", type=Path, metavar="IMAGE")
    args = parser.parse_args()
    try:
        ids, num_experts = read_trace(args.trace)
    except (OSError, StrataError) as error:
        raise SystemExit(f"error: {error}") from None
    num_keys = ids.shape[1] * num_experts
    sizes = args.slots or [max(1, num_keys * percent // 100) for percent in (6, 12, 20, 30, 40, 60)]
    if not all(0 < size <= num_keys for size in sizes):
        parser.error(f"--slots are from 1 to the model's {num_keys} experts")

    misses = replay(ids, num_experts, sizes)
    print(f"{len(ids):,} tokens; misses per token and layer, of {ids.shape[2]}")
    print(f"{'slots':>7}" + "".join(f"{name:>16}" for name in (*misses, "Strata / LRU")))
    for i, size in enumerate(sizes):
        ratio = misses["Strata"][i] / misses["LRU"][i] if misses["LRU"][i] else 1
        print(f"{size:7,}" + "".join(f"{values[i]:16.3f}" for values in misses.values()) + f"{ratio:16.3f}")
    if args.plot:
        plot(sizes, misses, args.trace.stem, args.plot)


if __name__ == "__main__":
    main()
