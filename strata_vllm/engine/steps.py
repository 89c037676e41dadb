"""Runs steps as they come. With no card, nothing more is needed."""

from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput

from strata_placement.ledger import Headroom
from strata_vllm.conversations.worker_side import open_transfers
from strata_vllm.engine.messages import StepNotes
from strata_vllm.engine.runtime import Runtime


class Steps:
    """Make it once the KV cache exists."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._stock = runtime, runtime.stock
        saves = runtime.launch.disk_cache
        self.transfers = open_transfers(runtime.stock.runner, runtime.check_sources) if saves else None

    @property
    def has_failed(self) -> bool:
        """Whether the step is one that will be recomputed."""
        return False

    def headroom(self) -> list[Headroom]:
        """Its card's, if it has one."""
        return []

    def execute(self, step: SchedulerOutput) -> Any:
        self.begin(step)
        return self.run(step)

    def begin(self, step: SchedulerOutput) -> int | None:
        """Takes in what the other stages have said. Returns an attempt that turns out to have failed, if any."""
        if not (stage := self._runtime.stage):
            return None
        notes = StepNotes.of(step)
        return stage.begin(step, notes.attempt if notes else 0, bool(notes and notes.is_only_step))

    def run(self, step: SchedulerOutput) -> Any:
        return self._stock.execute(step)

    def sample(self, grammar_output: Any) -> Any:
        return self._stock.sample(grammar_output)
