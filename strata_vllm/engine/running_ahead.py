"""Which steps the first stage may run on a guess, and where it keeps the recurrent states that those overwrite.

Such a step is an ordinary one, which is run again if the guess was wrong. So it must do nothing but decode. Its window
and the one before are no longer together than the longest, so KV and rings bear a wrong guess as they do wrong drafts,
and the states of the drafts that it does not make are free to hold the saved ones.
"""

from collections.abc import Mapping
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.request import Request

from strata_vllm.conversations.turns.moves import Copy
from strata_vllm.engine.messages import StepNotes
from strata_vllm.memory.kv_pages import new_blocks


class RunningAhead:
    def __init__(self, config: VllmConfig, kv_cache_manager: Any, most: int) -> None:
        managers = kv_cache_manager.coordinator.single_type_managers
        keeps_each_state = not config.cache_config.use_kda_recoverssm
        self.is_possible = config.parallel_config.pipeline_parallel_size > 1 and keeps_each_state
        self._states = {group: each for group, each in enumerate(managers) if isinstance(each, MambaManager)}
        self._most = most
        self._guessed: dict[str, int] = {}  # the tokens of the last step, if its answer has a guess

    def state_saves(
        self, step: SchedulerOutput, notes: StepNotes, requests: Mapping[str, Request]
    ) -> list[list[Copy]] | None:
        """Call for every step. None if it must wait for the last one's answer."""
        if not (tokens := step.num_scheduled_tokens):
            return None
        guessed, self._guessed = self._guessed, tokens if notes.drafts.checks_guess else {}
        if guessed != tokens or not _only_decodes(step, notes):
            return None
        ((name, num_tokens),) = tokens.items()
        if requests[name].num_output_placeholders < 2 * num_tokens:  # the answer is in, and the step was made for it
            return None
        saves: list[list[Copy]] = [[] for _ in range(num_tokens)]
        for group, manager in self._states.items():
            # Where a block ends, states move, and one goes to the prefix cache.
            column = (requests[name].num_tokens - 1) // manager.block_size
            blocks = [block.block_id for block in manager.req_to_blocks[name][column:]]
            if requests[name].num_computed_tokens // manager.block_size != column or len(blocks) != 1 + self._most:
                return None
            for token, of_token in enumerate(saves):
                of_token.append(Copy(group, blocks[token], blocks[num_tokens + token]))
        is_spare = any(copy.block in notes.spare_blocks for of_token in saves for copy in of_token)
        return None if is_spare else saves


def _only_decodes(step: SchedulerOutput, notes: StepNotes) -> bool:
    moves = notes.moves
    changes_requests = step.scheduled_new_reqs or step.finished_req_ids or step.preempted_req_ids
    moves_blocks = moves.settlings or moves.parked or moves.fetched or moves.from_marks or moves.to_marks
    return not (changes_requests or moves_blocks or list(new_blocks(step)))
