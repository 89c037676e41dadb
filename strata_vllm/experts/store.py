"""The RAM tier, where it has room for every expert."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from strata_vllm.device import machine
from strata_vllm.device.host_memory import HostMemory, RamRefused
from strata_vllm.errors import StrataError
from strata_vllm.experts.host import HostExperts


class ExpertStore:
    """VRAM only ever has copies, so eviction writes nothing back."""

    handle: int | None = None  # of the C layer's cache, if there is one
    zeros_address = 0  # of a matrix of zeros, for the device, if there is such a cache

    def __init__(self, layers: Sequence[HostExperts], host: HostMemory) -> None:
        host.release_margin()
        self._make_table(layers, host)
        for index in range(len(layers)):
            self._list_layer(index)

    def _make_table(self, layers: Sequence[HostExperts], host: HostMemory) -> None:
        self.layers, self.num_experts, self._host = layers, layers[0].num_experts, host
        if any(layer.num_experts != self.num_experts for layer in layers):
            raise StrataError("This model's layers have different numbers of experts, which Strata does not support.")
        by_size = defaultdict(list)
        for index, layer in enumerate(layers):
            by_size[layer.shape.num_bytes].append(index)
        self.pool_layers: list[list[int]] = list(by_size.values())  # that share slots, in every tier
        self.loose: list[int] = []  # layers that are left to the page cache, where the card cannot read
        self.most_at_once = self.num_experts  # that `locate` can be asked for
        # [layer, host or device, matrix, expert]
        table = host.allocate(8 * 6 * len(layers) * self.num_experts)
        self.table = table.data.view(torch.int64).view(len(layers), 2, 3, -1)
        self.addresses = self.table.numpy()

    @property
    def num_resident(self) -> int:
        return (len(self.layers) - len(self.loose)) * self.num_experts

    @property
    def has_small_ring(self) -> bool:
        """Whether a layer's experts cannot all be in pinned RAM at once."""
        return self.most_at_once < self.num_experts

    def locate(self, layer: int, experts: np.ndarray, keep: bool = True) -> np.ndarray:
        """The layer's host addresses, [3, experts]. Those of `experts` hold until the next call that may `keep`.

        An expert that is not kept passes through a ring. It is there until `most_at_once` more have been located.
        """
        return self.addresses[layer, 0]

    def holds(self, layer: int) -> np.ndarray:
        """A mask of the experts that do not pass through the ring."""
        return np.ones(self.num_experts, dtype=bool)

    def warm(self, ranking: np.ndarray) -> None:
        """Load the first experts of `ranking` that no card holds. It lists every `layer * experts + expert`."""

    def expect(self, layer: int, experts: np.ndarray) -> None:
        """Start reading experts that will probably be asked for, likeliest first."""

    def shed(self) -> int:
        """Give some RAM back, with nothing reading it. Returns how much, which is 0 once there is no more.

        A layer is left to the page cache, from which the kernel drops the pages of cold experts.
        """
        index = len(self.layers) - 1 - len(self.loose)
        if index < 0 or not (source := self.layers[index].source) or machine.is_in_ram(self.layers[index].files):
            return 0
        self.layers[index].hold_gguf(source, HostMemory(None))
        self.loose.append(index)
        self._list_layer(index)
        return self.num_experts * self.layers[index].shape.num_bytes

    def regain(self, most: int) -> int:
        """Take back what was shed last, if it is no more than this. Returns how much."""
        layer = self.layers[self.loose[-1]] if self.loose else None
        if not (layer and layer.source) or (num_bytes := self.num_experts * layer.shape.num_bytes) > most:
            return 0
        try:
            layer.hold_gguf(layer.source, self._host)
        except RamRefused:
            return 0
        self._list_layer(self.loose.pop())
        return num_bytes

    def _list_layer(self, layer: int) -> None:
        for index, matrices in enumerate(self.layers[layer].matrices):
            self.addresses[layer, :, index] = matrices.addresses(self.num_experts)


@contextmanager
def reading(layer: HostExperts) -> Iterator[None]:
    """For the CPU's work on a layer, whose experts may lie in a mapped file that has been cut short."""
    try:
        yield
    except OSError as error:
        raise read_error(error.errno or 0, layer.files) from error


def read_error(errno: int, paths: set[Path]) -> StrataError:
    names = ", ".join(sorted(map(str, paths)))
    return StrataError(
        f"Experts could not be read from {names} ({os.strerror(errno)}). The file has been cut short, or its disk is "
        "failing. Check it, and start again."
    )
