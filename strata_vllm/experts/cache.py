"""The expert cache in VRAM: a pool for each size of expert, resized together."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch

from strata_kernels.lookup import Counter, LayerLookup, Placement, Sources
from strata_placement.ledger import share_slots
from strata_placement.sizes import MIB
from strata_vllm.experts.host import HostExperts
from strata_vllm.experts.pool import SlotPool
from strata_vllm.experts.staging import StagingLayout
from strata_vllm.memory.driver import Driver

PAGE_BYTES = 32 * MIB  # large enough that lending a few GiB takes a few dozen driver calls


class ExpertCache:
    """Starts with no slots, and works with any number: an expert that finds none is read from RAM in place."""

    def __init__(self, driver: Driver, layers: Sequence[HostExperts], limit: int | None = None) -> None:
        self.layers = layers
        self.staging = StagingLayout.of(layers)
        self.counters = torch.zeros(len(Counter), dtype=torch.int64, device=driver.device)
        expert_bytes = sum(layer.num_experts * layer.shape.num_bytes for layer in layers)
        self._largest_share = 1.0 if limit is None else min(1.0, limit / expert_bytes)

        members = defaultdict(list)
        for index, layer in enumerate(layers):
            members[layer.shape.num_bytes, layer.num_experts].append(index)
        self.pools = [SlotPool(driver, [layers[i] for i in indices], PAGE_BYTES) for indices in members.values()]
        self._homes = {
            index: (pool, position * layers[index].num_experts)
            for pool, indices in zip(self.pools, members.values(), strict=True)
            for position, index in enumerate(indices)
        }
        placements = {count: Placement.empty(count, driver.device) for _, count in members}
        self.lookups = [self._lookup(i, placements[layer.num_experts]) for i, layer in enumerate(layers)]

    @property
    def num_slots(self) -> int:
        return sum(pool.num_slots for pool in self.pools)

    @property
    def num_bytes(self) -> int:
        return sum(pool.range.backed_bytes for pool in self.pools)

    @property
    def is_whole(self) -> bool:
        """Whether every expert is resident."""
        return all(pool.is_whole for pool in self.pools)

    @property
    def can_grow(self) -> bool:
        return any(pool.num_slots < self._most_slots(pool) for pool in self.pools)

    def would_be_whole(self, num_bytes: int) -> bool:
        return self._slots_within(num_bytes) == [pool.demand.num_experts for pool in self.pools]

    def shrink_to(self, num_bytes: int) -> None:
        for pool, num_slots in zip(self.pools, self._slots_within(num_bytes), strict=True):
            if num_slots < pool.num_slots:
                pool.shrink(num_slots)

    def grow_to(self, num_bytes: int) -> None:
        """New slots stay empty for the misses to come, unless there is one for every expert."""
        for pool, num_slots in zip(self.pools, self._slots_within(num_bytes), strict=True):
            if num_slots > pool.num_slots:
                pool.grow(num_slots)
                if pool.is_whole:
                    pool.fill()

    def fill(self) -> None:
        for pool in self.pools:
            pool.fill()

    def absent_experts(self) -> list[np.ndarray]:
        """A mask for each layer. Waits for the device."""
        slot_of = {pool: pool.tables.slot_of.cpu().numpy() for pool in self.pools}
        homes = (self._homes[index] for index in range(len(self.layers)))
        return [
            slot_of[pool][first_key : first_key + layer.num_experts] < 0
            for layer, (pool, first_key) in zip(self.layers, homes, strict=True)
        ]

    def check_integrity(self) -> None:
        for pool in self.pools:
            pool.check_integrity()

    def _most_slots(self, pool: SlotPool) -> int:
        return int(pool.demand.num_experts * self._largest_share)

    def _slots_within(self, num_bytes: int) -> list[int]:
        shares = share_slots([pool.demand for pool in self.pools], num_bytes, PAGE_BYTES)
        return [min(share, self._most_slots(pool)) for pool, share in zip(self.pools, shares, strict=True)]

    def _lookup(self, index: int, placement: Placement) -> LayerLookup:
        layer, (pool, first_key) = self.layers[index], self._homes[index]
        host = np.stack([matrices.device_addresses(layer.num_experts) for matrices in layer.matrices])
        sources = Sources(*(torch.from_numpy(a).to(self.counters.device) for a in (host, self.staging.offsets(layer))))
        return LayerLookup(pool.tables, first_key, sources, layer.shape.matrix_bytes, placement, self.counters)
