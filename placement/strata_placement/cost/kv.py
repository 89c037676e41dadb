"""What each stage's KV takes of its card, and of its link where it is paged. Arrays are [rows, stages]."""

import numpy as np

from strata_placement.cost import calibration
from strata_placement.cost.stages import Stages
from strata_placement.paging import KvSizes


class Kv:
    def __init__(self, stages: Stages) -> None:
        self._stages, self._paging = stages, stages.problem.paging
        self.token_bytes = stages.total(stages.tables.layers.token_bytes)
        if self._paging:
            self._sizes = KvSizes(stages.problem.model, stages.problem.options.kv_value_bytes)
            self._num_layers = stages.total(stages.tables.layers.attention_layers)
            self._cell_bytes = self._num_layers * self._sizes.cell_bytes  # of a token

    def on_card(self, num_tokens: int) -> np.ndarray:
        """With so many in use, over all requests."""
        if not (paging := self._paging):
            return num_tokens * self.token_bytes
        all_tokens = paging.ram_tokens + self._sizes.spare_tokens
        num_tokens = all_tokens if num_tokens >= paging.ram_tokens else num_tokens
        one_layer = np.minimum(self._num_layers, 1) * self._sizes.cell_bytes * num_tokens  # a prompt may pick it all
        resident = np.maximum(min(num_tokens, paging.resident_tokens) * self._cell_bytes, one_layer)
        tables = all_tokens * self._num_layers * calibration.CELL_TABLE_BYTES
        return resident + num_tokens * (self.token_bytes - self._cell_bytes) + tables

    def step_seconds(self) -> np.ndarray | float:
        """That paging adds to a decode step, by row."""
        if not (paging := self._paging):
            return 0.0
        stages, workload = self._stages, self._stages.problem.workload
        absent = max(0, 1 - paging.resident_tokens / (workload.num_tokens * workload.num_requests))
        picks = min(stages.problem.model.attended_tokens or 0, workload.num_tokens) * workload.num_requests
        misses = picks * (1 + stages.window_drafts) ** calibration.WINDOW_EXPONENT * absent * calibration.NEW_PICKS
        seconds = misses * self._cell_bytes / stages.link_rate + self._num_layers * calibration.CELL_LOOKUP_SECONDS
        return seconds.sum(axis=1)

    def prompt_seconds(self, chunk: np.ndarray) -> np.ndarray | float:
        """That it adds to the prompts, by row. New cells cross twice. Past the resident tokens, a chunk fetches all."""
        if not (paging := self._paging):
            return 0.0
        workload = self._stages.problem.workload
        fetched_again = max(0, workload.prompt_tokens**2 - paging.resident_tokens**2) / (2 * chunk)
        crossings = workload.num_requests * (2 * workload.prompt_tokens + fetched_again)
        return (crossings * self._cell_bytes / self._stages.link_rate).max(axis=1)
