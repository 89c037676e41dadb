"""Ways to lay a model out on cards, many at once. Each row is one layout, and all have the same number of stages."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Layouts(NamedTuple):
    cards: np.ndarray  # [rows, stages], indices into Problem.cards
    bounds: np.ndarray  # [rows, stages + 1]: a stage has the layers from its bound to the next
    helpers: np.ndarray  # [rows, stages], a bit for each card that helps the stage
    drafts: np.ndarray  # [rows, 1], tokens drafted in a step
    chunk: np.ndarray  # [rows, 1], the longest prompt chunk, where memory allows it

    @classmethod
    def join(cls, parts: Sequence["Layouts"]) -> "Layouts":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def num_rows(self) -> int:
        return len(self.cards)

    @property
    def num_stages(self) -> int:
        return self.cards.shape[1]

    @property
    def stage_set(self) -> np.ndarray:
        """[rows], a bit for each card that is a stage."""
        return (1 << self.cards).sum(axis=1)

    @property
    def helper_set(self) -> np.ndarray:
        return self.helpers.sum(axis=1)

    def take(self, rows: Any) -> "Layouts":
        return Layouts(*(field[rows] for field in self))

    def by_column(self) -> "Layouts":
        """The same, stored so that numpy's inner loops run along the many rows and not the few stages."""
        return Layouts(*map(np.asfortranarray, self))


def members(card_set: int) -> list[int]:
    return [card for card in range(int(card_set).bit_length()) if card_set >> card & 1]
