"""Eviction policies on one pool of equal slots. `keys` is [look-ups, top_k]: each row is one token in one layer.

Every policy ranks an expert when it is used, whatever the cache holds, and the lowest rank is evicted.
"""

import numba
import numpy as np


@numba.njit(cache=True)
def count_misses(keys: np.ndarray, ranks: np.ndarray, num_slots: int, first_counted: int) -> int:
    slot_of = np.full(keys.max() + 1, -1)
    key_in, rank_in = np.full(num_slots, -1), np.full(num_slots, -np.inf)
    misses = 0
    for now in range(len(keys)):
        for key in keys[now]:  # a look-up never evicts what it uses
            if slot_of[key] >= 0:
                rank_in[slot_of[key]] = np.inf
        for key in keys[now]:
            if slot_of[key] < 0:
                misses += now >= first_counted
                slot = rank_in.argmin()
                if rank_in[slot] < np.inf:
                    if key_in[slot] >= 0:
                        slot_of[key_in[slot]] = -1
                    slot_of[key], key_in[slot], rank_in[slot] = slot, key, np.inf
        for choice, key in enumerate(keys[now]):
            if slot_of[key] >= 0:
                rank_in[slot_of[key]] = ranks[now, choice]
    return misses


def best_fixed_misses(keys: np.ndarray, num_slots: int, first_counted: int) -> int:
    """With hindsight, and nothing to load."""
    return int(np.sort(np.bincount(keys[first_counted:].ravel()))[::-1][num_slots:].sum())


def lru_ranks(keys: np.ndarray) -> np.ndarray:
    return np.broadcast_to(np.arange(len(keys), dtype=np.float64)[:, None], keys.shape).copy()


@numba.njit(cache=True)
def belady_ranks(keys: np.ndarray) -> np.ndarray:
    """The optimum among policies that load every miss: evict what is needed last."""
    ranks, next_use = np.empty(keys.shape), np.full(keys.max() + 1, float(len(keys)))
    for now in range(len(keys) - 1, -1, -1):
        for choice, key in enumerate(keys[now]):
            ranks[now, choice], next_use[key] = -next_use[key], now
    return ranks


@numba.njit(cache=True)
def strata_ranks(keys: np.ndarray, num_layers: int, half_life: float, steps_per_doubling: float) -> np.ndarray:
    """The look-up kernel's rule, in steps: the time of use, plus a bonus for each doubling of recent uses."""
    ranks, uses, last_used = np.empty(keys.shape), np.zeros(keys.max() + 1), np.zeros(keys.max() + 1)
    for now in range(len(keys)):
        step = now / num_layers
        for choice, key in enumerate(keys[now]):
            uses[key] = 1 + uses[key] * 2 ** ((last_used[key] - step) / half_life)
            last_used[key], ranks[now, choice] = step, step + steps_per_doubling * np.log2(uses[key])
    return ranks
