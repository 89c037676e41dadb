"""What Strata's scheduler and worker tell each other, riding on vLLM's own messages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput, KVConnectorOutput, ModelRunnerOutput

from strata_placement.acceptance import Verdict
from strata_placement.ledger import Headroom
from strata_vllm.conversations.messages import blocks_to_load
from strata_vllm.conversations.turns.moves import Copy, Moves
from strata_vllm.drafting.guide import DraftNotes
from strata_vllm.memory.kv_pages import new_blocks


@dataclass(frozen=True)
class StepNotes:
    """From the scheduler."""

    attempt: int  # goes up after each failed step; steps scheduled before that was known must not run
    kept_blocks: list[int] | None  # if given, the only KV blocks whose contents still matter
    spare_blocks: Sequence[int] = ()  # held by a request, but out of use in this step
    woken_blocks: Sequence[int] = ()  # spare before, and in use now
    drafts: DraftNotes = field(default_factory=DraftNotes)
    is_only_step: bool = False  # no other step can run beside it, on another stage
    keeps_loan: bool = False  # a prompt is waiting out the replies' turn, and moving its pages twice would cost more
    moves: Moves = field(default_factory=Moves)
    # If the first stage may run it on a guess: the copies that save the last step's states, for each of its tokens.
    state_saves: Sequence[Sequence[Copy]] | None = None

    def attach(self, step: SchedulerOutput) -> None:
        step.strata_notes = self

    @staticmethod
    def of(step: SchedulerOutput) -> "StepNotes | None":
        """None for vLLM's warm-up steps."""
        return getattr(step, "strata_notes", None)


def added_blocks(step: SchedulerOutput) -> list[int]:
    """The KV blocks that get memory for a step. The scheduler counts them, and the worker backs them."""
    notes = StepNotes.of(step)
    noted = [*notes.woken_blocks, *notes.moves.filled_blocks()] if notes else []
    return [*new_blocks(step), *blocks_to_load(step), *noted]


@dataclass
class StepOutput(ModelRunnerOutput):
    """From the worker."""

    has_failed: bool = False  # it ran out of memory, or the card gave up waiting for the host
    verdicts: Sequence[Verdict] = ()  # one for each request that decoded
    headroom: Sequence[Headroom] = ()  # of each stage that has a card
    has_held: bool | None = None  # the guess of this answer, if there was one

    @classmethod
    def of(cls, output: ModelRunnerOutput) -> "StepOutput":
        return cls(**{each.name: getattr(output, each.name) for each in fields(output)})


class PendingOutput(AsyncModelRunnerOutput):
    """Passes a step's output through `finish` once the device has produced it."""

    def __init__(
        self, pending: AsyncModelRunnerOutput, finish: Callable[[ModelRunnerOutput], ModelRunnerOutput]
    ) -> None:
        self._pending, self._finish = pending, finish

    def get_output(self) -> ModelRunnerOutput:
        return self._finish(self._pending.get_output())

    def get_kv_connector_output(self) -> KVConnectorOutput | None:
        return self._pending.get_kv_connector_output()
