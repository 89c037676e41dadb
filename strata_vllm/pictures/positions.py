"""Positions along three axes. Text advances on all of them, and a picture's tokens by their row and column."""

from collections.abc import Sequence

import numpy as np
import torch
from vllm.multimodal.inputs import MultiModalFeatureSpec


def positions_of(tokens: Sequence[int], features: Sequence[MultiModalFeatureSpec]) -> tuple[torch.Tensor, int]:
    """[3, tokens], and what is added to the index of each later token. It stands in for the model's own method."""
    positions, done, shift = np.empty((3, len(tokens)), dtype=np.int64), 0, 0
    for feature in features:
        start, (rows, columns) = feature.mm_position.offset, feature.data["grid"].data.tolist()
        positions[:, done:start] = np.arange(done, start) + shift
        done = start + rows * columns
        positions[:, start:done] = np.indices((1, rows, columns)).reshape(3, -1) + start + shift
        shift += max(rows, columns) - rows * columns
    positions[:, done:] = np.arange(done, len(tokens)) + shift
    return torch.from_numpy(positions), shift
