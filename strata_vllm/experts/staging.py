"""Where a prompt's absent experts land: one layer's worth of VRAM, in parts that are reused one at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from strata_vllm.experts.host import HostExperts

NUM_PARTS = 4


@dataclass(frozen=True)
class StagingLayout:
    """A part holds a range of experts: all their gates, then ups, then downs, so that neighbours copy as one."""

    experts_per_part: int
    part_bytes: int

    @classmethod
    def of(cls, layers: Sequence[HostExperts]) -> "StagingLayout":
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

    def copies(self, part: int, layer: HostExperts, absent: np.ndarray, staging: int) -> list[tuple[int, int, int]]:
        """(device address, host address, bytes) for a part's experts that the mask `absent` marks."""
        experts = self.experts_in(part, layer)
        edges = np.flatnonzero(np.diff(absent[experts.start : experts.stop], prepend=False, append=False))
        runs = (edges + experts.start).reshape(-1, 2).tolist()
        copies = []
        for matrices, offsets in zip(layer.matrices, self.offsets(layer).tolist(), strict=True):
            is_contiguous = matrices.stride == matrices.num_bytes
            for first, end in runs if is_contiguous else [(e, e + 1) for run in runs for e in range(*run)]:
                copies.append(
                    (staging + offsets[first], matrices.host_address(first), (end - first) * matrices.num_bytes)
                )
        return copies
