"""Where a long prompt's absent experts land: a layer is cut into parts, which take a few places in VRAM in turn."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from strata_placement.ledger import NUM_PARTS, NUM_PLACES
from strata_vllm.device.driver import Copies, list_copies
from strata_vllm.experts.host import HostExperts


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
        return NUM_PLACES * self.part_bytes

    def experts_in(self, part: int, layer: HostExperts) -> range:
        return range(layer.num_experts)[part * self.experts_per_part : (part + 1) * self.experts_per_part]

    def offsets(self, index: int, layer: HostExperts) -> np.ndarray:
        """int64 [3, experts]. `index` is the layer's."""
        part, position = np.divmod(np.arange(layer.num_experts), self.experts_per_part)
        place, sizes = (index * NUM_PARTS + part) % NUM_PLACES, np.array(layer.shape.matrix_bytes)[:, None]
        return place * self.part_bytes + (sizes.cumsum(0) - sizes) * self.experts_per_part + position * sizes


def merged_copies(targets: np.ndarray, sources: np.ndarray, matrix_bytes: Sequence[int]) -> Copies:
    """Between addresses, [3, experts]. Matrices that are neighbours at both ends make one copy."""
    copies = list_copies(targets, sources, np.array(matrix_bytes)[:, None])
    follows = (copies[1:, :2] == copies[:-1, :2] + copies[:-1, 2:]).all(axis=1)
    is_start = np.append(True, ~follows)
    is_start[:: targets.shape[1]] = True  # the next tensor may be pinned apart
    merged = copies[is_start]
    merged[:, 2] = np.add.reduceat(copies[:, 2], np.flatnonzero(is_start))
    return merged
