"""Checks that a cache's tables agree with each other, and with the bytes in its slots."""

import ctypes

import numpy as np


def check_integrity(cache, store):
    """Of a stage's cache or a helper's. An expert that a helper is still filling counts as absent."""
    absent = cache.absent_experts()
    for pool in cache.pools:
        key_in, slot_of = pool.tables.key_in.cpu().numpy(), pool.tables.slot_of.cpu().numpy()
        occupied = np.flatnonzero(key_in >= 0)
        assert (occupied < pool.num_slots).all()
        assert (slot_of[key_in[occupied]] == occupied).all() and (slot_of >= 0).sum() == len(occupied)
        slots = pool.range.tensor.view(len(key_in), -1)
        for slot in occupied[~absent[pool.layers].ravel()[key_in[occupied]]].tolist():
            position, expert = divmod(int(key_in[slot]), store.num_experts)
            layer = pool.layers[position]
            addresses = store.locate(layer, np.array([expert]), keep=False)[:, expert].tolist()
            expected = b"".join(map(ctypes.string_at, addresses, store.layers[layer].shape.matrix_bytes))
            assert slots[slot].cpu().numpy().tobytes() == expected, f"slot {slot}"
