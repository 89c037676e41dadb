"""How much VRAM a card has left for Strata."""

import os
from collections.abc import Callable

from strata_placement.ledger import RUNTIME_BYTES
from strata_vllm.device.cards import Card


class Gauge:
    """Create it before CUDA starts on the card."""

    def __init__(self, card: Card, cap: int | None, owner: "Gauge | None") -> None:
        """Cards that one process makes of one GPU have one figure in NVML. The first is the `owner` of the others, and
        answers for all that is not their own."""
        self._is_guest, self._guests = owner is not None, list[Gauge]()
        if owner:
            owner._guests.append(self)
        self.card, self.cap = card, cap
        self.own_bytes: Callable[[], int] = lambda: 0  # what torch and our pages hold
        self._free_before_cuda = card.free_bytes()
        self._overhead = RUNTIME_BYTES
        self.lowest_free = self._free_before_cuda if cap is None else min(cap, self._free_before_cuda)

    def calibrate(self) -> None:
        """Measure the context, kernels and graphs, in case NVML cannot. The bounds allow for other programs."""
        self._overhead = min(max(self._measure_overhead(), RUNTIME_BYTES // 2), 3 * RUNTIME_BYTES)

    def held_bytes(self) -> int:
        if self._is_guest:
            return self.own_bytes()
        in_process = self.card.process_bytes(os.getpid())
        return in_process - self._guest_bytes() if in_process else self.own_bytes() + self._overhead

    def free_bytes(self) -> int:
        free = self.card.free_bytes()
        if self.cap is not None:
            free = min(free, self.cap - self.held_bytes())
        self.lowest_free = min(self.lowest_free, free)
        return free

    def _measure_overhead(self) -> int:
        return self._free_before_cuda - self.card.free_bytes() - self.own_bytes() - self._guest_bytes()

    def _guest_bytes(self) -> int:
        return sum(guest.own_bytes() for guest in self._guests)
