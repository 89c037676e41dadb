"""Improves layouts, each by its best move, until none helps."""

import numpy as np

from strata_placement.cost.forecast import score
from strata_placement.cost.tables import Tables
from strata_placement.layouts import Layouts
from strata_placement.search.moves import neighbours

MOST_MOVES = 24  # bounds the time on models of very many layers


def best_of_each(groups: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """The row with each group's lowest score, and the earliest among equals."""
    order = np.lexsort((scores, groups))
    return order[np.diff(groups[order], prepend=-1) != 0]


def descend(tables: Tables, layouts: Layouts, rows: np.ndarray) -> np.ndarray:
    """Changes these rows of `layouts` in place, and returns every row's score."""
    scores = score(tables, layouts)
    for _ in range(MOST_MOVES):
        if not len(rows):
            break
        origins, moved = neighbours(tables.problem, layouts.take(rows).by_column())
        moved_scores = score(tables, moved)
        best = best_of_each(origins, moved_scores)
        best = best[moved_scores[best] < scores[rows[origins[best]]]]
        rows = rows[origins[best]]
        scores[rows] = moved_scores[best]
        for field, moved_field in zip(layouts, moved, strict=True):
            field[rows] = moved_field[best]
    return scores
