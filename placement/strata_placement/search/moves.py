"""The layouts one change away, with the same cards in the same roles. No move breaks an override."""

import itertools
from collections.abc import Iterator

import numpy as np

from strata_placement.layouts import Layouts
from strata_placement.ledger import LARGEST_CHUNK, SMALLEST_CHUNK
from strata_placement.problem import Problem
from strata_placement.search.seeds import FEW_STAGES

Move = tuple[np.ndarray, Layouts]  # the rows that it applies to, as a mask, and every row after it


def neighbours(problem: Problem, layouts: Layouts) -> tuple[np.ndarray, Layouts]:
    """Each neighbour's row in `layouts`, and the neighbours."""
    moves = [*_chunks(problem, layouts), *_drafts(problem, layouts), *_helpers(problem, layouts)]
    if not problem.options.split:
        moves += _transfers(problem, layouts)
    if not problem.options.keeps_order:
        moves += _swaps(problem, layouts)
    rows = np.flatnonzero(np.concatenate([applies for applies, _ in moves]))
    return rows % layouts.num_rows, Layouts.join([moved for _, moved in moves]).take(rows)


def _chunks(problem: Problem, layouts: Layouts) -> Iterator[Move]:
    num_tokens = problem.workload.prompt_tokens * problem.workload.num_requests
    shorter = (SMALLEST_CHUNK << doublings for doublings in itertools.count())
    for chunk in (LARGEST_CHUNK, *itertools.takewhile(lambda size: size < min(num_tokens, LARGEST_CHUNK), shorter)):
        yield layouts.chunk[:, 0] != chunk, layouts._replace(chunk=np.full_like(layouts.chunk, chunk))


def _drafts(problem: Problem, layouts: Layouts) -> Iterator[Move]:
    for count in (*problem.draft_counts, *problem.overlapped_counts(layouts.num_stages)):
        yield layouts.drafts[:, 0] != count, layouts._replace(drafts=np.full_like(layouts.drafts, count))


def _helpers(problem: Problem, layouts: Layouts) -> Iterator[Move]:
    """A helper serves another stage."""
    if not layouts.helpers.any():
        return
    for card, stage in itertools.product(range(len(problem.cards)), range(layouts.num_stages)):
        helpers = layouts.helpers & ~(1 << card)
        helpers[:, stage] |= 1 << card
        yield (layouts.helper_set - layouts.helpers[:, stage]) >> card & 1 == 1, layouts._replace(helpers=helpers)


def _transfers(problem: Problem, layouts: Layouts) -> Iterator[Move]:
    """One stage gives layers to another. Those between keep their number."""
    counts = (1, 2, 4, 8) if layouts.num_stages <= FEW_STAGES else (1, 3)
    for before, after in itertools.combinations(range(layouts.num_stages), 2):
        for shift in (*counts, *(-count for count in counts)):
            bounds = layouts.bounds.copy(order="F")
            bounds[:, before + 1 : after + 1] += shift
            yield _is_valid(bounds), layouts._replace(bounds=bounds)


def _swaps(problem: Problem, layouts: Layouts) -> Iterator[Move]:
    """Two stages change places, with their helpers and, unless the split is given, their numbers of layers."""
    for one, other in itertools.combinations(range(layouts.num_stages), 2):
        order, bounds = np.arange(layouts.num_stages), layouts.bounds.copy(order="F")
        order[[one, other]] = other, one
        if not problem.options.split:
            bounds[:, 1:] = np.diff(bounds)[:, order].cumsum(axis=1)
        swapped = layouts._replace(cards=layouts.cards[:, order], helpers=layouts.helpers[:, order], bounds=bounds)
        yield _is_valid(bounds), swapped


def _is_valid(bounds: np.ndarray) -> np.ndarray:
    return np.asarray((bounds[:, 1:] > bounds[:, :-1]).all(axis=1))
