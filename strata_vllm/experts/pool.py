"""Slots of one size: the host's side of their tables, and their memory."""

from collections.abc import Sequence

import numpy as np
import torch

from strata_kernels.lookup import Pool
from strata_placement.ledger import PoolDemand
from strata_vllm.experts.host import HostExperts
from strata_vllm.memory.driver import Driver
from strata_vllm.memory.pages import PagedRange


class SlotPool:
    """Slots 0 to `num_slots - 1` have memory. Methods that change the pool need an idle device."""

    def __init__(self, driver: Driver, layers: Sequence[HostExperts], page_bytes: int) -> None:
        self._driver, self._layers = driver, layers
        self._experts_per_layer = layers[0].num_experts
        self.demand = PoolDemand(layers[0].shape.num_bytes, len(layers) * self._experts_per_layer)
        self.num_slots = 0
        num_keys = self.demand.num_experts
        self.range = PagedRange(driver, num_keys * self.demand.slot_bytes, page_bytes)
        self._slots = self.range.tensor.view(num_keys, -1)
        self.tables = Pool(
            header=torch.tensor([self.range.address, 0, 0], device=driver.device),
            slot_of=torch.full((num_keys,), -1, dtype=torch.int32, device=driver.device),
            key_in=torch.full((num_keys,), -1, dtype=torch.int32, device=driver.device),
            last_used=torch.full((num_keys,), -1, dtype=torch.int64, device=driver.device),
        )

    @property
    def is_whole(self) -> bool:
        return self.num_slots == self.demand.num_experts

    def shrink(self, num_slots: int) -> None:
        """Drop the coldest experts. The pages that go are the last, so warmer experts there move down first."""
        key_in, last_used = self._read()
        by_warmth = np.argsort(-last_used[: self.num_slots], kind="stable")
        kept, dropped = by_warmth[:num_slots], by_warmth[num_slots:]
        sources, targets = kept[kept >= num_slots], dropped[dropped < num_slots]
        for source, target in zip(sources.tolist(), targets.tolist(), strict=True):
            self._slots[target].copy_(self._slots[source])
        for table in (key_in, last_used):
            table[targets] = table[sources]
            table[num_slots:] = -1
        self._write(key_in, last_used)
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

    def fill(self) -> None:
        """Load absent experts into the empty slots, evenly over the layers, as the first to be evicted."""
        key_in, last_used = self._read()
        empty = np.flatnonzero(key_in[: self.num_slots] < 0)
        absent = np.setdiff1d(np.arange(self.demand.num_experts), key_in)
        keys = absent[np.argsort(absent % self._experts_per_layer, kind="stable")][: len(empty)]
        copies = []
        for slot, key in zip(empty.tolist(), keys.tolist(), strict=True):
            layer, expert = divmod(key, self._experts_per_layer)
            target = self.range.address + slot * self.demand.slot_bytes
            for matrices in self._layers[layer].matrices:
                copies.append((target, matrices.host_address(expert), matrices.num_bytes))
                target += matrices.num_bytes
        self._driver.upload(copies)
        key_in[empty], last_used[empty] = keys, 0
        self._write(key_in, last_used)

    def check_integrity(self) -> None:
        """The tables agree with each other, and every slot holds its expert's bytes."""
        key_in, slot_of = self._read()[0], self.tables.slot_of.cpu().numpy()
        occupied = np.flatnonzero(key_in >= 0)
        assert (occupied < self.num_slots).all()
        assert (slot_of[key_in[occupied]] == occupied).all() and (slot_of >= 0).sum() == len(occupied)
        for slot in occupied.tolist():
            layer, expert = divmod(int(key_in[slot]), self._experts_per_layer)
            expected = torch.cat([blocks.flatten() for blocks, _ in self._layers[layer].blocks(expert)])
            assert torch.equal(self._slots[slot].cpu(), expected), f"slot {slot}"

    def _set_num_slots(self, num_slots: int) -> None:
        self.num_slots = num_slots
        self.tables.header[1] = num_slots

    def _read(self) -> tuple[np.ndarray, np.ndarray]:
        return self.tables.key_in.cpu().numpy(), self.tables.last_used.cpu().numpy()

    def _write(self, key_in: np.ndarray, last_used: np.ndarray) -> None:
        slot_of, occupied = np.full_like(key_in, -1), np.flatnonzero(key_in >= 0)
        slot_of[key_in[occupied]] = occupied
        self.tables.key_in.copy_(torch.from_numpy(key_in))
        self.tables.last_used.copy_(torch.from_numpy(last_used))
        self.tables.slot_of.copy_(torch.from_numpy(slot_of))
