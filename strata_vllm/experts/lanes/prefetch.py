"""Where a prompt's absent experts land: one layer's worth of VRAM, in parts that are reused one at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from strata_vllm.experts.host import HostExperts

NUM_PARTS = 4
Copy = tuple[int, int, int]  # device address, host address, bytes


@dataclass(frozen=True)
class PrefetchLayout:
    """A part holds a range of experts: all their gates, then ups, then downs, so that neighbours copy as one."""

    experts_per_part: int
    part_bytes: int

    @classmethod
    def of(cls, layers: Sequence[HostExperts]) -> "PrefetchLayout":
        experts_per_part = -(-max(layer.num_experts for layer in layers) // NUM_PARTS)
        return cls(experts_per_part, experts_per_part * max(layer.shape.num_bytes for layer in layers))

    @property
    def num_bytes(self) -> int:
        return NUM_PARTS * self.part_bytes

    def experts_in(self, part: int, layer: HostExperts) -> range:
        return range(layer.num_experts)[part * self.experts_per_part : (part + 1) * self.experts_per_part]

    def offsets(self, layer: HostExperts) -> np.ndarray:
        """int64 [3, experts]"""
        part, position = np.divmod(np.arange(layer.num_experts), self.experts_per_part)
        sizes = np.array(layer.shape.matrix_bytes)[:, None]
        return part * self.part_bytes + (sizes.cumsum(0) - sizes) * self.experts_per_part + position * sizes

    def copies(
        self, layer: HostExperts, experts: np.ndarray, addresses: np.ndarray, prefetch_buffer: int
    ) -> list[Copy]:
        """What brings these experts of one part, in ascending order, from their host `addresses`, [3, experts]."""
        copies: list[Copy] = []
        for sources, offsets, size in zip(addresses, self.offsets(layer), layer.shape.matrix_bytes, strict=True):
            sources, offsets = sources[experts], offsets[experts]
            follows = (np.diff(sources, prepend=0) == size) & (np.diff(offsets, prepend=0) == size)
            starts = np.flatnonzero(~follows)
            sizes = np.diff(starts, append=len(experts)) * size
            copies += zip(
                (prefetch_buffer + offsets[starts]).tolist(), sources[starts].tolist(), sizes.tolist(), strict=True
            )
        return copies
