"""Slots of one size: the host's side of their tables, and their memory."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from strata_kernels.cache.lookup import Pool
from strata_placement.ledger import PoolDemand
from strata_vllm.device.driver import Driver, list_copies
from strata_vllm.device.pages import PagedRange
from strata_vllm.experts.store import ExpertStore


class SlotPool:
    """Slots 0 to `num_slots - 1` have memory. Methods that change the pool need an idle device."""

    def __init__(
        self, driver: Driver, store: ExpertStore, layers: Sequence[int], page_bytes: int, device: torch.device
    ) -> None:
        """The tables are on `device`, which for a helper is not the driver's."""
        self._driver, self._store, self.layers = driver, store, layers
        self.demand = PoolDemand(store.layers[layers[0]].shape.num_bytes, len(layers) * store.num_experts)
        self.num_slots = 0
        num_keys = self.demand.num_experts
        self.range = PagedRange(driver, num_keys * self.demand.slot_bytes, page_bytes)
        self.tables = Pool(
            header=torch.tensor([self.range.address, 0, 0, 0], device=device),
            slot_of=torch.full((num_keys,), -1, dtype=torch.int32, device=device),
            key_in=torch.full((num_keys,), -1, dtype=torch.int32, device=device),
            ranks=torch.full((num_keys,), -1, dtype=torch.int64, device=device),
        )

    @property
    def is_whole(self) -> bool:
        return self.num_slots == self.demand.num_experts

    def shrink(self, num_slots: int, take_back: Callable[[np.ndarray], np.ndarray] | None = None) -> None:
        """Drop the coldest experts. The pages that go are the last, so warmer experts there move down first.

        `take_back` is given the model's keys of those, and says where in RAM to copy each.
        """
        key_in, ranks = self._read()
        by_warmth = np.argsort(-ranks[: self.num_slots], kind="stable")
        kept, dropped = by_warmth[:num_slots], by_warmth[num_slots:]
        if take_back:
            self._write_back(dropped[key_in[dropped] >= 0], key_in, take_back)
        sources, targets = kept[kept >= num_slots], dropped[dropped < num_slots]
        moves = list_copies(self._addresses(targets), self._addresses(sources), self.demand.slot_bytes)
        self._driver.move(moves[key_in[sources] >= 0])
        for table in (key_in, ranks):
            table[targets] = table[sources]
            table[num_slots:] = -1
        self._write(key_in, ranks)
        self._set_num_slots(num_slots)
        self._driver.synchronize()
        self.range.keep_only(self.range.first_pages(num_slots * self.demand.slot_bytes))

    def grow(self, num_slots: int) -> None:
        """As far as memory allows: another program may have just taken it."""
        try:
            self.range.back(self.range.first_pages(num_slots * self.demand.slot_bytes))
        except torch.OutOfMemoryError:
            num_slots = self.range.backed_bytes // self.demand.slot_bytes
        self._set_num_slots(num_slots)

    def fill(self, first_ranks: np.ndarray) -> None:
        """Load the best absent experts into the empty slots. `first_ranks` is the whole model's [layers, experts].

        An expert with a negative rank is left out.
        """
        key_in, ranks = self._read()
        first_ranks = first_ranks[self.layers].ravel()
        empty = np.flatnonzero(key_in[: self.num_slots] < 0)
        absent = np.setdiff1d(np.flatnonzero(first_ranks >= 0), key_in)
        keys = absent[np.argsort(-first_ranks[absent])][: len(empty)]
        empty = empty[: len(keys)]
        positions, experts = np.divmod(keys, self._store.num_experts)
        for position, layer in enumerate(self.layers):
            ours, most = np.flatnonzero(positions == position), self._store.most_at_once
            for first in range(0, len(ours), most):
                self._load(layer, experts[ours[first : first + most]], empty[ours[first : first + most]])
        key_in[empty], ranks[empty] = keys, first_ranks[keys]
        self._write(key_in, ranks)

    def _write_back(self, slots: np.ndarray, key_in: np.ndarray, take_back: Callable[[np.ndarray], np.ndarray]) -> None:
        positions, experts = np.divmod(key_in[slots], self._store.num_experts)
        targets = take_back(np.take(self.layers, positions) * self._store.num_experts + experts)
        self._driver.download(list_copies(targets, self._addresses(slots), self.demand.slot_bytes)[targets != 0])

    def _load(self, layer: int, experts: np.ndarray, slots: np.ndarray) -> None:
        sources = self._store.locate(layer, experts, keep=False)[:, experts]
        sizes = np.array(self._store.layers[layer].shape.matrix_bytes)[:, None]
        self._driver.upload(list_copies(self._addresses(slots) + sizes.cumsum(0) - sizes, sources, sizes))
        self._driver.synchronize()  # the next experts may pass through the same RAM

    def _addresses(self, slots: np.ndarray) -> np.ndarray:
        return self.range.address + slots * self.demand.slot_bytes

    def _set_num_slots(self, num_slots: int) -> None:
        self.num_slots = num_slots
        self.tables.header[1] = num_slots

    def _read(self) -> tuple[np.ndarray, np.ndarray]:
        return self.tables.key_in.cpu().numpy(), self.tables.ranks.cpu().numpy()

    def _write(self, key_in: np.ndarray, ranks: np.ndarray) -> None:
        slot_of, occupied = np.full_like(key_in, -1), np.flatnonzero(key_in >= 0)
        slot_of[key_in[occupied]] = occupied
        self.tables.key_in.copy_(torch.from_numpy(key_in))
        self.tables.ranks.copy_(torch.from_numpy(ranks))
        self.tables.slot_of.copy_(torch.from_numpy(slot_of))
