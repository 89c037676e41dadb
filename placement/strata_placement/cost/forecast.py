"""The memory and the time of whole layouts, and the one number that the search minimises."""

from dataclasses import replace

import numpy as np

from strata_placement.cost import calibration
from strata_placement.cost.decode import Decode
from strata_placement.cost.memory import Memory
from strata_placement.cost.prefill import Prefill
from strata_placement.cost.stages import Stages
from strata_placement.cost.tables import Tables
from strata_placement.cost.tiers import Tiers
from strata_placement.layouts import Layouts
from strata_placement.sizes import MIB

UNFIT = 1e9  # the score of a layout that does not fit, before its shortfall is added
_BATCH_STAGES = 8192  # keeps the arrays in the CPU's cache


class Forecast:
    def __init__(self, tables: Tables, layouts: Layouts, keeps_chunk: bool = False) -> None:
        self.stages = Stages(tables, layouts)
        self.memory = Memory(self.stages, keeps_chunk)
        self.tiers = Tiers(self.stages, self.memory)
        self.decode = Decode(self.stages, self.memory, self.tiers)
        self.prefill = Prefill(self.stages, self.memory, self.tiers)
        self.prefill.seconds += self.memory.kv.prompt_seconds(self.memory.chunk)
        self.corrections = tables.corrections.of(layouts)
        step_seconds = self.decode.step_seconds + self.memory.kv.step_seconds()
        self.token_seconds = self.corrections[:, 0] * step_seconds / self.decode.tokens_per_step
        self.prompt_seconds = self.corrections[:, 1] * self.prefill.seconds
        reply_seconds = tables.problem.workload.reply_tokens * self.token_seconds
        self.request_seconds = self.prompt_seconds + self.prefill.refill_seconds + reply_seconds
        # Most of an agent's prompts only add a turn, and borrow too little to push experts out.
        spared = (1 - calibration.FRESH_PROMPT_SHARE) * self.corrections[:, 1] * self.prefill.pushed_out_seconds
        self.weighed_seconds = self.request_seconds - spared
        self.shortfall = self.memory.shortfall.sum(axis=1)

    def full_token_seconds(self) -> float:
        """Of the first layout, with one request that fills the plan's context."""
        problem = self.stages.problem
        filled = replace(problem, fills_context=True, options=replace(problem.options, max_model_len=problem.context))
        return float(Forecast(Tables(filled), self.stages.layouts).token_seconds[0])


def score(tables: Tables, layouts: Layouts) -> np.ndarray:
    """Lower is better. Times are rounded, so that no choice hangs on the last bits, and a longer chunk breaks a tie."""
    scores, rows_at_once = np.empty(layouts.num_rows), _BATCH_STAGES // layouts.num_stages
    for start in range(0, layouts.num_rows, rows_at_once):
        batch = layouts.take(slice(start, start + rows_at_once)).by_column()
        forecast = Forecast(tables, batch)
        seconds = np.minimum(forecast.weighed_seconds, UNFIT / 2).round(6) - 1e-8 * np.log2(batch.chunk[:, 0])
        is_void = forecast.stages.lacks_experts | forecast.stages.hosts.are_misplaced(batch.cards, batch.helpers)
        unfit = UNFIT * (1 + is_void) + np.ceil(forecast.shortfall / MIB)
        seconds = np.where(is_void, 2 * UNFIT, seconds)
        scores[start : start + rows_at_once] = np.where(forecast.shortfall > 0, unfit, seconds)
    return scores
