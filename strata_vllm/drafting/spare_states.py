"""vLLM gives each request a recurrent state for every draft that it might make. Those out of use need no memory."""

from collections import defaultdict, deque
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import MambaManager

from strata_placement.draft_window import batch_class
from strata_placement.overlap import chain_length

MEMORY_STEPS = 32  # for which a length keeps its states: moving pages stalls the card


class SpareStates:
    """They are the last blocks of a request's table in each recurrent group, one for each draft."""

    def __init__(self, kv_cache_manager: Any, most: int) -> None:
        managers = kv_cache_manager.coordinator.single_type_managers
        self._tables = [manager.req_to_blocks for manager in managers if isinstance(manager, MambaManager)]
        self._most = most
        # By size of batch, or a burst's first request would have all the others hold states for its longer window.
        self._recent_lengths: dict[int, deque[int]] = defaultdict(lambda: deque(maxlen=MEMORY_STEPS))
        self._verified: dict[str, int] = {}  # by request, in its last step: the next resumes from one of those states
        self._spare: list[int] = []

    def after(self, step: SchedulerOutput, running: list[str], overlaps: bool = False) -> tuple[list[int], list[int]]:
        """The blocks that need no memory in this step, and those that needed none before but do now."""
        length = step.num_spec_tokens_to_schedule
        recent_lengths = self._recent_lengths[batch_class(len(running))]
        if step.num_scheduled_tokens:
            recent_lengths.append(chain_length(length) if overlaps else length)
        before = self._verified
        self._verified = {name: before.get(name, 0) for name in running}
        self._verified |= {
            name: len(step.scheduled_spec_decode_tokens.get(name, ())) for name in step.num_scheduled_tokens
        }
        lately = max(recent_lengths, default=0)
        spare = [
            block.block_id
            for name, verified in self._verified.items()
            if (count := self._most - max(lately, verified, before.get(name, 0)))
            for table in self._tables
            for block in table[name][-count:]
        ]
        woken, self._spare = set(self._spare).difference(spare), spare
        held = (block.block_id for table in self._tables for name in running for block in table[name])
        return spare, list(woken.intersection(held)) if woken else []
