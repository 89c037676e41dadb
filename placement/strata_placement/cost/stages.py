"""What each stage of some layouts runs, and on what. Arrays are [rows, stages]."""

import numpy as np

from strata_placement.cost.tables import Tables
from strata_placement.layouts import Layouts


class Stages:
    def __init__(self, tables: Tables, layouts: Layouts) -> None:
        self.tables, self.layouts, self.problem = tables, layouts, tables.problem
        self.is_last = np.arange(layouts.num_stages) == layouts.num_stages - 1
        self.has_draft = np.logical_and(self.is_last, layouts.drafts > 0, order="F")  # see Layouts.by_column
        self.first, self.end = layouts.bounds[:, :-1], layouts.bounds[:, 1:] + self.has_draft  # with the draft block
        counts = self.problem.overlapped_counts(layouts.num_stages)
        self.overlaps = layouts.drafts >= min(counts, default=np.inf)  # [rows, 1]
        self.window_drafts = np.where(self.overlaps, layouts.drafts // 2, layouts.drafts)
        self._edges = np.concatenate([self.first, self.end[:, -1:]], axis=1)

        sums, cards = tables.layers, tables.cards
        self.num_layers = self.end - self.first
        self.dense_bytes, self.dense_weights = self.total(sums.dense_bytes), self.total(sums.dense_weights)
        self.expert_bytes, self.expert_weights = self.total(sums.expert_bytes), self.total(sums.expert_weights)
        self.expert_layers = self.total(sums.expert_layers)
        self.lacks_experts = (np.diff(sums.expert_layers[layouts.bounds]) == 0).any(axis=1)  # [rows]: in any stage
        self.num_experts = self.expert_layers * self.problem.model.num_experts
        self.memory_rate, self.flop_rate = cards.memory[layouts.cards], cards.flops[layouts.cards]
        self.decode_rate, self.link_rate = cards.decode[layouts.cards], cards.link[layouts.cards]
        self.has_helpers = bool(layouts.helpers.any())
        self.hosts = tables.hosts(layouts.num_stages)

    def total(self, running: np.ndarray) -> np.ndarray:
        at_edges = running[self._edges]
        return at_edges[:, 1:] - at_edges[:, :-1]

    def share_of(self, num_bytes: np.ndarray) -> np.ndarray:
        """Of each stage's experts, that these bytes hold."""
        return np.minimum(1, np.maximum(num_bytes, 0) / np.maximum(self.expert_bytes, 1))
