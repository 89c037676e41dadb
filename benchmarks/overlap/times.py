"""The times of two stages, in seconds: measured, or from the cost model."""

import random
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, Field

from strata_placement.cost import calibration
from strata_placement.cost.forecast import Forecast
from strata_placement.cost.tables import Tables
from strata_placement.layouts import Layouts
from strata_placement.model import Model
from strata_placement.options import MOST_DRAFT_TOKENS, PlanOptions
from strata_placement.planner import make_plan
from strata_placement.problem import Problem
from strata_placement.rig import Rig

SPREAD, NUM_SAMPLES = 0.08, 64  # assumed, of a stage's time from step to step

Seconds = Annotated[float, Field(ge=0, le=60)]
Samples = Annotated[list[Seconds], Field(min_length=1)]


class WindowTimes(BaseModel):
    first: Samples  # from the answer's arrival until the hand-off
    last: Samples  # from the hand-off until the answer, with as many drafts again
    shared: Seconds  # that the stage with less of it waits for the CPU and the disk, which two at once would share


class StageTimes(BaseModel):
    version: Literal[1] = 1
    source: str
    windows: list[WindowTimes] = Field(min_length=MOST_DRAFT_TOKENS + 1, max_length=MOST_DRAFT_TOKENS + 1)  # by drafts
    preparing: Seconds  # the last stage's host, before it can use the hand-off
    draft_pass: Seconds
    state_copy: Seconds  # one token's, on the first stage

    @classmethod
    def read(cls, path: Path) -> "StageTimes":
        return cls.model_validate_json(path.read_bytes())

    @classmethod
    def predict(cls, model: Model, rig: Rig, options: PlanOptions) -> "StageTimes":
        """At the plan's cut."""
        plan, generator = make_plan(model, rig, options), random.Random(0)
        if len(plan.stages) != 2 or plan.helpers:
            raise ValueError(f"the replay needs two stages and no helper, and the plan is {plan.summary}")
        problem = Problem.of(model, rig, replace(options, draft_tokens=MOST_DRAFT_TOKENS))
        cards = [problem.cards.index(stage.card) for stage in plan.stages]
        fixed = cards, [0, *plan.split, len(model.layers)], [0, 0]
        rows = [(*fixed, [drafts], [plan.prefill_chunk]) for drafts in range(MOST_DRAFT_TOKENS + 1)]
        decode = Forecast(Tables(problem), Layouts(*map(np.array, zip(*rows, strict=True)))).decode

        def spread(seconds: float) -> list[float]:
            factors = np.array([generator.lognormvariate(0, SPREAD) for _ in range(NUM_SAMPLES)])
            return list(seconds * factors / factors.mean())

        windows = [
            WindowTimes(first=spread(first), last=spread(last), shared=waits.min())
            for (first, last), waits in zip(decode.stage_seconds, decode.misses + decode.disk, strict=True)
        ]
        return cls(
            source=f"the cost model, for {plan.summary}",
            windows=windows,
            preparing=calibration.PREPARING_SECONDS,
            draft_pass=decode.pass_seconds()[0],
            state_copy=decode.state_copy_seconds()[0],
        )
