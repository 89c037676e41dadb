"""A stage's expert cache in VRAM."""

import numpy as np
import torch

from strata_kernels.cache.lookup import DEAL_UNIT, Counter, History, LayerLookup, Placement, Sources, Swaps
from strata_placement.deal import Deal, deal_to_cpu
from strata_vllm.device.driver import Driver
from strata_vllm.experts.budgeted_store import BudgetedStore
from strata_vllm.experts.lanes.prefetch import PrefetchLayout
from strata_vllm.experts.pool import SlotPool
from strata_vllm.experts.pools import Pools
from strata_vllm.experts.store import ExpertStore


class ExpertCache(Pools):
    """Starts with no slots, and works with any number: an expert that finds none is read from RAM in place."""

    def __init__(
        self, driver: Driver, store: ExpertStore, limit: int | None = None, num_trunk_layers: int | None = None
    ) -> None:
        """Layers after the trunk's are a draft's. They get a token or so of a request, and are never prefetched."""
        super().__init__(driver, store, len(store.layers), limit, driver.device)
        self.store, self.layers = store, store.layers
        self.num_trunk_layers = num_trunk_layers or len(self.layers)
        self.prefetch_layout = PrefetchLayout.of(self.layers[: self.num_trunk_layers])
        geometry, device = (len(self.layers), store.num_experts), driver.device
        self.counters = torch.zeros(len(Counter), dtype=torch.int64, device=device)
        self.counters[Counter.CLOCK] = geometry[0] * geometry[1]  # what is loaded ahead of use ranks below this
        self.first_ranks = np.broadcast_to(np.arange(store.num_experts)[::-1], geometry)
        self._history = History(
            *(torch.zeros(geometry, dtype=dtype, device=device) for dtype in (torch.int64, torch.float32, torch.int64))
        )
        self._deals: dict[int, Deal] = {}
        self.lookups = [self._lookup(index) for index in range(len(self.layers))]

    def start_from(self, ranking: np.ndarray | None = None) -> None:
        """Forget past use, and fill the empty slots from `ranking`, which lists every `layer * experts + expert`."""
        if ranking is not None:
            self.first_ranks = (len(ranking) - 1 - np.argsort(ranking)).reshape(self.first_ranks.shape)
        for table in self._history:
            table.zero_()
        for pool in self.pools:
            pool.fill(self.first_ranks)

    def set_deal(self, layer: int, deal: Deal) -> None:
        self._deals[layer] = deal
        self._write_deal(layer, deal)

    def follow_store(self) -> None:
        """After RAM was shed or regained. Graphs stay valid: the CPU takes every miss that the card could not read."""
        for layer, deal in self._deals.items():
            self._write_deal(layer, deal_to_cpu(self.store.num_experts) if layer in self.store.loose else deal)
            self.lookups[layer].sources.host.copy_(self.store.table[layer, 1])

    def count_uses(self) -> np.ndarray:
        """[layers, experts]. Waits for the device."""
        return self._history.uses.cpu().numpy()

    def absent_experts(self) -> np.ndarray:
        """A mask, [layers, experts]. Waits for the device."""
        return torch.stack([lookup.slots for lookup in self.lookups]).cpu().numpy() < 0

    def _write_deal(self, layer: int, deal: Deal) -> None:
        units = np.round(np.append(deal.on_cpu, deal.late_fetches) * DEAL_UNIT.value)
        self.lookups[layer].sources.deal.copy_(torch.from_numpy(np.append(units, deal.most_pairs)))

    def _shrink(self, pool: SlotPool, num_slots: int) -> None:
        pool.shrink(num_slots, self.store.take_back if isinstance(self.store, BudgetedStore) else None)

    def _grow(self, pool: SlotPool, num_slots: int) -> None:
        """New slots stay empty for the misses to come, unless there is one for every expert."""
        pool.grow(num_slots)
        if pool.is_whole:
            pool.fill(self.first_ranks)

    def _lookup(self, index: int) -> LayerLookup:
        layer, device = self.layers[index], self.counters.device
        pool = self.pool_of(index)
        sources = Sources(
            host=self.store.table[index, 1].to(device, copy=True),
            prefetched=torch.from_numpy(self.prefetch_layout.offsets(index, layer)).to(device),
            deal=torch.zeros(layer.num_experts + 3, dtype=torch.int32, device=device),
        )
        # A late fetch reads its layer's placement while the next layer is looked up, so each has its own.
        return LayerLookup(
            pool.tables,
            pool.layers.index(index) * layer.num_experts,
            History(*(t[index] for t in self._history)),
            sources,
            Placement.empty(layer.num_experts, device),
            self.counters,
            layer.shape.matrix_bytes,
            len(self.layers),
            Swaps.empty(layer.num_experts, device) if self.store.handle else None,
        )
