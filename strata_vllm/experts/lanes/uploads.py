"""Copies of experts to the card that the host queues, however few of them pinned RAM holds at once."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from strata_vllm.device.driver import Copies, Driver
from strata_vllm.experts.store import ExpertStore

ListCopies = Callable[[np.ndarray, np.ndarray], Copies]  # from some experts, and their layer's host addresses
RING_PARTS = 4


class Uploads:
    """The store's ring is refilled a part at a time, while the other parts cross the link."""

    def __init__(self, driver: Driver, store: ExpertStore) -> None:
        self._driver, self._store = driver, store
        self._crossing: deque[tuple[Any, int]] = deque()  # an event, and how many experts it follows

    def queue(self, layer: int, experts: np.ndarray, list_copies: ListCopies) -> float:
        """On the current stream. Returns the seconds that reading them took."""
        store, seconds = self._store, 0.0
        if store.handle is None:
            self._driver.upload(list_copies(experts, store.locate(layer, experts)))
            return seconds
        size = -(-store.most_at_once // RING_PARTS)
        for batch in (experts[first : first + size] for first in range(0, len(experts), size)):
            while sum(count for _, count in self._crossing) + len(batch) > store.most_at_once:
                self._crossing.popleft()[0].synchronize()
            start = time.monotonic()
            addresses = store.locate(layer, batch, keep=False)
            seconds += time.monotonic() - start
            self._driver.upload(list_copies(batch, addresses))
            crossed = torch.get_device_module(self._driver.device).Event()
            crossed.record()
            self._crossing.append((crossed, len(batch)))
        return seconds
