"""The RAM tier: every expert, or as many as a budget allows with the rest read from the model's files."""

import ctypes
import os
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from strata_kernels import native
from strata_kernels.native.structures import RamLayout
from strata_placement.sizes import MIB, format_size
from strata_vllm.device.host_memory import HostBytes, HostMemory, RamRefused
from strata_vllm.errors import StrataError
from strata_vllm.experts.host import HostExperts

_BLOCK, _CHUNK_BYTES = 4096, 256 * MIB
SMALLEST_RING = 16  # a token's experts, and one for each helper


class ExpertStore:
    """RAM holds every expert. VRAM only ever has copies, so eviction writes nothing back."""

    handle: int | None = None  # of the C layer's cache, if there is one
    zeros_address = 0  # of a matrix of zeros, for the device, if there is such a cache

    def __init__(self, layers: Sequence[HostExperts], host: HostMemory) -> None:
        host.release_margin()
        self._make_table(layers, host)

    def _make_table(self, layers: Sequence[HostExperts], host: HostMemory) -> None:
        self.layers, self.num_experts = layers, layers[0].num_experts
        if any(layer.num_experts != self.num_experts for layer in layers):
            raise StrataError("This model's layers have different numbers of experts, which Strata does not support.")
        self.num_resident = len(layers) * self.num_experts
        self.most_at_once = self.num_experts  # that `locate` can be asked for
        # [layer, host or device, matrix, expert]
        self.table = host.allocate(8 * 6 * self.num_resident).data.view(torch.int64).view(len(layers), 2, 3, -1)
        self.addresses = self.table.numpy()
        for addresses, layer in zip(self.addresses, layers, strict=True):
            for index, matrices in enumerate(layer.matrices):
                addresses[:, index] = matrices.addresses(self.num_experts)

    @property
    def bytes_read(self) -> int:
        return 0

    def locate(self, layer: int, experts: np.ndarray, keep: bool = True) -> np.ndarray:
        """The layer's host addresses, [3, experts]. Those of `experts` hold until the next call that may `keep`.

        An expert that is not kept passes through a ring. It is there until `most_at_once` more have been located.
        """
        return self.addresses[layer, 0]

    def warm(self, ranking: np.ndarray) -> None:
        """Load the first experts of `ranking`, which lists every `layer * experts + expert`."""

    def expect(self, layer: int, experts: np.ndarray) -> None:
        """Start reading experts that will probably be asked for, likeliest first."""


class BudgetedStore(ExpertStore):
    """RAM holds the experts that were last asked for. If pinning stops short of the budget, it makes do."""

    def __init__(self, layers: Sequence[HostExperts], host: HostMemory, budget: int, may_cache: bool = False) -> None:
        """With `may_cache`, the budget is the driver's limit on pinning. Reads then go through the page cache."""
        self._make_table(layers, host)
        if any((layer.paths == None).any() for layer in layers):  # noqa: E711
            raise StrataError(
                "The experts do not fit in RAM, and cannot be read from this checkpoint as they are used: it stores "
                "them transposed or in another type than --dtype. Use a GGUF of the model."
            )
        self._host, self._chunks, self._was_refused = host, list[HostBytes](), False
        slot_bytes = [
            sum(-(-size // _BLOCK) * _BLOCK + _BLOCK for size in layer.shape.matrix_bytes) for layer in layers
        ]
        zeros = host.allocate(max(max(layer.shape.matrix_bytes) for layer in layers) + _BLOCK)
        self._chunks.append(zeros)
        self.zeros_address = zeros.device_address
        self.addresses[:, 0], self.addresses[:, 1] = zeros.data.data_ptr(), zeros.device_address
        ring, budget = self._carve_ring(max(slot_bytes), budget, is_pinning_limited=may_cache)
        self.most_at_once = len(ring)
        share = min(1.0, max(0, budget - len(ring) * max(slot_bytes)) / (sum(slot_bytes) * self.num_experts))
        pools = self._carve_pools({size: int(share * self.num_experts * slot_bytes.count(size)) for size in slot_bytes})
        host.release_margin()
        may_cache |= self._was_refused
        bounds = np.cumsum([0, *map(len, pools.values())])
        self._pool_of = np.array([list(pools).index(size) for size in slot_bytes])
        self._pool_sizes, self.num_resident = np.diff(bounds), int(bounds[-1])

        offsets = np.stack([layer.offsets for layer in layers])
        self._fds, is_direct = _open_files(layers, wants_direct=not may_cache and not (offsets % 16).any())
        self._arrays = (
            np.stack([np.vectorize(self._fds.get, otypes=[np.int64])(layer.paths) for layer in layers]),
            offsets,
            np.array([layer.shape.matrix_bytes for layer in layers]),
            np.stack([bounds[self._pool_of], bounds[self._pool_of + 1]], axis=1),
            np.array([slot for slots in (*pools.values(), ring) for slot in slots]),
        )
        self._layout = RamLayout(
            len(layers), self.num_experts, is_direct, not (is_direct or may_cache),
            *(array.ctypes.data for array in self._arrays), self.num_resident, len(ring), self.addresses.ctypes.data,
        )  # fmt: skip
        self.handle = native.library().strata_ram_start(ctypes.byref(self._layout))
        if not self.handle:
            raise StrataError("No thread could be started to read experts. Raise the limit on processes (ulimit -u).")
        weakref.finalize(self, _stop, self.handle, self._fds, vars(self).copy()).atexit = False

    @property
    def bytes_read(self) -> int:
        return self._layout.bytes_read

    def locate(self, layer: int, experts: np.ndarray, keep: bool = True) -> np.ndarray:
        ids = np.ascontiguousarray(experts, np.int32)
        if error := native.library().strata_ram_locate(self.handle, layer, ids.ctypes.data, len(ids), keep):
            raise read_error(error, self.layers[layer].files)
        return self.addresses[layer, 0]

    def warm(self, ranking: np.ndarray) -> None:
        layers, experts = np.divmod(ranking, self.num_experts)
        chosen = np.zeros(len(ranking), dtype=bool)
        for pool, size in enumerate(self._pool_sizes):
            chosen[np.flatnonzero(self._pool_of[layers] == pool)[:size]] = True
        for part in np.array_split(np.flatnonzero(chosen), 4)[::-1]:  # the hottest last, to be evicted last
            for layer in np.unique(layers[part]).tolist():
                self.locate(layer, np.sort(experts[part][layers[part] == layer]))

    def expect(self, layer: int, experts: np.ndarray) -> None:
        ids = np.ascontiguousarray(experts, np.int32)
        native.library().strata_ram_expect(self.handle, layer, ids.ctypes.data, len(ids))

    def _carve_ring(self, slot_bytes: int, budget: int, is_pinning_limited: bool) -> tuple[list[tuple[int, int]], int]:
        """For a whole layer, unless the driver will not pin that much. Returns the slots, and the budget that holds."""
        whole = slot_bytes * self.num_experts
        if (budget >= whole or not is_pinning_limited) and (ring := self._carve(slot_bytes, self.num_experts)):
            return ring, budget
        least, pinnable = min(SMALLEST_RING, self.num_experts), self._host.pinnable(whole) * 7 // 8
        budget = min(budget, pinnable)
        if ring := self._carve(slot_bytes, max(least, budget * 7 // 8 // slot_bytes)):  # the pools' part reads ahead
            return ring, budget
        self._host.release_margin()
        if ring := self._carve(slot_bytes, least):
            return ring, 0
        raise StrataError(
            f"The driver would not pin {format_size(slot_bytes * least)} of RAM, the least that experts can pass "
            "through. Close other programs that use the GPU or, under WSL2, raise `memory` in .wslconfig."
        )

    def _carve_pools(self, wanted: dict[int, int]) -> dict[int, list[tuple[int, int]]]:
        """In rounds, so that if pinning stops, every pool is short by a like share."""
        pools: dict[int, list[tuple[int, int]]] = {size: [] for size in wanted}
        num_rounds = 1 + sum(size * count for size, count in wanted.items()) // _CHUNK_BYTES
        for done in range(1, num_rounds + 1):
            for size, slots in pools.items():
                slots += self._carve(size, wanted[size] * done // num_rounds - len(slots))
                if len(slots) < wanted[size] * done // num_rounds:
                    return pools
        return pools

    def _carve(self, slot_bytes: int, count: int) -> list[tuple[int, int]]:
        """The host and device addresses of `count` slots, or of none."""
        try:
            with self._host.for_weights():
                self._chunks += [self._host.allocate(slot_bytes * count)] if count else []
        except RamRefused:
            self._was_refused = True
            return []
        offsets = range(0, slot_bytes * count, slot_bytes)
        return [(self._chunks[-1].data.data_ptr() + at, self._chunks[-1].device_address + at) for at in offsets]


def read_error(errno: int, paths: set[Path]) -> StrataError:
    names = ", ".join(sorted(map(str, paths)))
    return StrataError(
        f"Experts could not be read from {names} ({os.strerror(errno)}). The file has been cut short, or its disk is "
        "failing. Check it, and start again."
    )


def _open_files(layers: Sequence[HostExperts], wants_direct: bool) -> tuple[dict[Path, int], bool]:
    """Direct reads leave no second copy in the page cache, but not every file system has them."""
    paths = sorted({path for layer in layers for path in layer.files})
    if wants_direct:
        try:
            return {path: os.open(path, os.O_RDONLY | os.O_DIRECT) for path in paths}, True
        except OSError:
            pass
    return {path: os.open(path, os.O_RDONLY) for path in paths}, False


def _stop(handle: int, fds: dict[Path, int], memory_in_use: object) -> None:
    native.library().strata_ram_stop(handle)
    for fd in fds.values():
        os.close(fd)
