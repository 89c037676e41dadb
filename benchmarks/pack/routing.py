"""How a pack's routing would fare in expert caches."""

import itertools

import numpy as np

from benchmarks.pack.blocks import stream
from benchmarks.pack.spec import TOP_K, PackSpec
from benchmarks.pack.walk import Walk, router


def print_stats(spec: PackSpec) -> None:
    """Replay the routing of a walk from id 0 (embedding only, no branches) through caches."""
    walk, total = Walk(spec), spec.layers * spec.experts
    length, slots = min(4096, spec.vocab // 2), np.array([4500, 7101, 8579, 10337]) * total // 24576
    sample = stream(spec.seed, "profile").integers(spec.vocab, size=4096)  # for the static set
    ids = np.unique([*range(length), *range(spec.vocab // 2, spec.vocab // 2 + length), *sample])
    x, routes = walk.embed(ids), np.zeros((spec.vocab, spec.layers, TOP_K), np.int32)
    for layer in range(spec.layers):
        routes[ids, layer] = np.argpartition(x @ router(spec, layer).T, -TOP_K)[:, -TOP_K:] + layer * spec.experts
    rank = np.argsort(np.argsort(-np.bincount(routes[sample].ravel(), minlength=total)))
    drafted, token = [], 0
    while token < length - 4:
        drafted.append(list(itertools.accumulate(range(3), lambda t, _: walk.draft[t], initial=token)))
        token += sum(np.cumprod(np.diff(drafted[-1], prepend=token - 1) == 1))
    print(f"tokens per step with 3 drafts: {token / len(drafted):.2f}")
    print(f"per layer and step: distinct experts; misses at {slots.tolist()} slots")
    true = [range(window[0], window[0] + 4) for window in drafted]
    for name, windows in (("1 token", np.c_[:length]), ("4 true tokens", true), ("1 + 3 drafts", drafted)):
        last, rows = np.full(total, -1.0), []
        for step, window in enumerate(windows):
            used = np.unique(routes[list(window)])
            lru = (last[used, None] <= np.sort(last)[::-1][slots]).sum(axis=0)
            rows.append([len(used), *(rank[used, None] >= slots).sum(axis=0), *lru])
            last[used] = step + used / total
        mean = (np.mean(rows[len(rows) // 4 :], axis=0) / spec.layers).round(2)  # after warm-up
        print(f"{name:14}{mean[0]:6}  static {mean[1:5].tolist()}  LRU {mean[5:].tolist()}")
