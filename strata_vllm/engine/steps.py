"""Runs steps as they come. With no card, nothing more is needed."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput

from strata_placement.ledger import Headroom
from strata_vllm.conversations.turns.mover import Mover
from strata_vllm.conversations.turns.moves import Copy, Moves
from strata_vllm.conversations.turns.ram_slots import take_slots
from strata_vllm.conversations.worker_side import open_transfers
from strata_vllm.engine.build import PINNED_MARGIN
from strata_vllm.engine.messages import StepNotes
from strata_vllm.engine.runtime import Runtime
from strata_vllm.memory.ram_kv.store import RamKv


class Steps:
    """Make it once the KV cache exists."""

    def __init__(self, runtime: Runtime, ram_kv: RamKv | None = None) -> None:
        self._runtime, self._stock, self.ram_kv = runtime, runtime.stock, ram_kv
        saves = runtime.launch.disk_cache
        self.transfers = open_transfers(runtime.stock.runner, runtime.check_sources, ram_kv) if saves else None
        self.mover, self._moves = Mover(runtime.stock.runner, ram_kv), Moves()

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
        notes = StepNotes.of(step) or StepNotes(0, None)
        overlap = notes.drafts.checks_guess, notes.state_saves is not None
        return stage.begin(step, notes.attempt, notes.is_only_step, *overlap)

    def run(self, step: SchedulerOutput) -> Any:
        self._moves = notes.moves if (notes := StepNotes.of(step)) else Moves()
        if self._moves.num_slots not in (None, len(self.mover.ram)):
            self.size_ram_cache(self._moves.num_slots or 0)
        self.mover.before_pages_move(self._moves)
        self._make_room(step)
        self.mover.before_step(self._moves)
        if self.ram_kv:
            self.ram_kv.before_step(step)
        if notes and notes.state_saves and self._runtime.stage and self._runtime.stage.is_ahead:
            self.mover.copy([copy for of_token in notes.state_saves for copy in of_token])
        if (pictures := self._runtime.pictures) and (parts := pictures.follow(step)):
            with pictures.placed(parts, self._lend_to_tower):
                return self._stock.execute(step)
        return self._stock.execute(step)

    def confirm(self, step: SchedulerOutput) -> bool:
        """After a run on a guess. Waits for the real answer. Returns whether the run stands, or else undoes it."""
        stage, notes = self._runtime.stage, StepNotes.of(step)
        assert stage and notes and notes.state_saves is not None
        saves = notes.state_saves

        def restore(num_sampled: int) -> None:
            """The first token's blocks also have the convolutions' inputs, for the whole window."""
            wanted = (copy for token in {0, num_sampled - 1} for copy in saves[token])
            self.mover.copy([Copy(group, saved, block) for group, block, saved in wanted])

        return stage.confirm(None if self.has_failed else restore)

    def sample(self, grammar_output: Any) -> Any:
        output = self._stock.sample(grammar_output)
        self.mover.after_step(self._moves)
        return output

    def guess(self) -> None:
        """On the last stage, once its answer has left."""
        if speculator := self._stock.speculator:
            speculator.finish_guess()

    def size_ram_cache(self, num_slots: int) -> None:
        """What it held is lost."""
        if driver := self._runtime.card.driver if self._runtime.card else None:
            driver.synchronize()
        self.mover.ram = take_slots(num_slots, self.mover.block_bytes, driver, 2 * PINNED_MARGIN * bool(num_slots))

    def _make_room(self, step: SchedulerOutput) -> None:
        """RAM is there already."""

    def _lend_to_tower(self, num_bytes: int) -> AbstractContextManager[None]:
        return card.memory.lending_to_tower(num_bytes) if (card := self._runtime.card) else nullcontext()
