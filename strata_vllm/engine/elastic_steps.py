"""Steps on a card. They get their memory from the expert cache, and survive running out of it or of patience."""

import time
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExperts
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput

from strata_kernels.host import mailbox
from strata_placement.ledger import Headroom
from strata_vllm.engine.messages import PendingOutput, StepNotes, StepOutput, added_blocks
from strata_vllm.engine.patience import Patience
from strata_vllm.engine.runtime import Runtime
from strata_vllm.engine.steps import Steps
from strata_vllm.experts.lanes.host import HostLane
from strata_vllm.memory.ram_kv.store import RamKv
from strata_vllm.stages.hidden_states import FailedUpstream

logger = init_logger(f"vllm.{__name__}")

PROMPT_LOGPROB_ROWS = 1024  # vLLM scores a prompt this many tokens at a time


class ElasticSteps(Steps):
    def __init__(self, runtime: Runtime, ram_kv: RamKv | None = None) -> None:
        super().__init__(runtime, ram_kv)
        assert runtime.card is not None and runtime.card.memory.kv is not None
        self.card, self.kv = runtime.card, runtime.card.memory.kv
        self._experts, self._memory = self.card.experts, self.card.memory
        self._attempt: int | None = None  # of the step being run; None in warm-up
        self._failed_attempt, self._failures_in_a_row = -1, 0
        self._num_resumed = 0  # how often the card has given up on the host, and been set going again
        self._scoring_prompts: set[str] = set()
        self._patience = Patience()
        self.may_replay = True  # whether this step may use a graph

    @property
    def has_failed(self) -> bool:
        return self._attempt is not None and self._attempt <= self._failed_attempt

    def headroom(self) -> list[Headroom]:
        return [self._memory.headroom] if self._memory.headroom else []

    def begin(self, step: SchedulerOutput) -> None:
        if not self._runtime.stage:
            return
        notes = StepNotes.of(step)
        with self._memory.lock:
            if (failed_attempt := super().begin(step)) is not None:
                self._failed_attempt = max(self._failed_attempt, failed_attempt)
            if notes and notes.attempt != (self._attempt or 0):
                self._drop_blocks()  # the scheduler has dropped every block, whichever stage failed

    def run(self, step: SchedulerOutput) -> Any:
        notes, lane = StepNotes.of(step), self._experts.lane
        with self._memory.lock:
            if lane and lane.late_part:
                self._resume(lane)
            self._attempt = notes.attempt if notes else None
            if notes and notes.kept_blocks is not None:
                self.kv.keep_only(notes.kept_blocks)
            self.kv.use(added_blocks(step))
            self.kv.spare(notes.spare_blocks if notes else ())
            if not self.has_failed:
                try:
                    return super().run(step)
                except FailedUpstream:
                    self._failed_attempt = self._attempt or 0
                    return self._skip(step)
                except torch.OutOfMemoryError as error:
                    self._note_failure(error)
                self._recover()  # outside the handler, whose traceback holds the step's tensors
            return self._skip(step)

    def confirm(self, step: SchedulerOutput) -> bool:
        with self._memory.lock:
            try:
                return super().confirm(step)
            except FailedUpstream:
                self._failed_attempt = max(self._failed_attempt, self._attempt or 0)
                return False

    def guess(self) -> None:
        with self._memory.lock:
            try:
                super().guess()
            except torch.OutOfMemoryError:  # nothing but the guess is lost
                self.forget_partial_step()

    def sample(self, grammar_output: Any) -> Any:
        with self._memory.lock:
            if not self.has_failed:
                try:
                    output = super().sample(grammar_output)
                    self._failures_in_a_row = 0
                    return self._unless_given_up(output)
                except torch.OutOfMemoryError as error:
                    self._note_failure(error)
                self._recover()
        return _failure()

    def forget_partial_step(self) -> None:
        """Clear what a forward pass that raised has left behind."""
        self.card.driver.synchronize()
        self._experts.helpers.forget_partial_step()
        self._stock.runner.execute_model_state = None
        for module in (each for model in self._stock.models for each in model.modules()):
            if isinstance(module, SharedExperts):
                module._output = [None] * len(module._output)

    def _unless_given_up(self, output: Any) -> Any:
        """Only once a step's output is there is it known whether the card waited for all that it needed."""
        lane, num_resumed = self._experts.lane, self._num_resumed
        if not (lane and self._stock.runner.is_last_pp_rank):
            return output

        def judge(output: ModelRunnerOutput) -> ModelRunnerOutput:
            # In this order: another thread may be resuming, and it counts before it clears.
            return _failure() if lane.late_part or num_resumed != self._num_resumed else output

        return PendingOutput(output, judge) if isinstance(output, AsyncModelRunnerOutput) else judge(output)

    def _make_room(self, step: SchedulerOutput) -> None:
        self._scoring_prompts -= step.finished_req_ids
        for request in step.scheduled_new_reqs:
            if request.sampling_params and request.sampling_params.prompt_logprobs is not None:
                self._scoring_prompts.add(request.req_id)
        num_scored = sum(step.num_scheduled_tokens.get(name, 0) for name in self._scoring_prompts)
        is_scoring = self._stock.runner.is_last_pp_rank and num_scored > self._experts.max_decode_tokens
        rows = min(num_scored, PROMPT_LOGPROB_ROWS) if is_scoring else 0
        logprob_bytes = rows * self._stock.config.model_config.get_vocab_size() * 8  # the logits, and a float32 copy
        num_tokens, is_new = step.total_num_scheduled_tokens, bool(step.scheduled_new_reqs)
        if is_new and self._memory.is_open:
            self._memory.note_request()
        num_decoded = len(step.num_scheduled_tokens) + sum(map(len, step.scheduled_spec_decode_tokens.values()))
        has_prompt = is_new or num_tokens > num_decoded
        self._experts.is_patient = self._patience.lasts
        self.may_replay = not self._experts.is_patient and self._experts.can_replay(num_tokens)
        if num_tokens and not has_prompt:
            self._patience.count_decode_step()
        keeps_loan = bool((notes := StepNotes.of(step)) and notes.keeps_loan)
        self._memory.prepare(num_tokens, has_prompt, logprob_bytes, keeps_loan, len(step.num_scheduled_tokens))
        if self._experts.lane:
            self._experts.lane.wake()

    def _resume(self, lane: HostLane) -> None:
        """The card has given up on the host, so the steps that have been launched count as failed."""
        self.forget_partial_step()
        self._experts.forget_unanswered()
        self._num_resumed += 1
        if self._attempt is not None:
            self._failed_attempt = max(self._failed_attempt, self._attempt)
            self._drop_blocks()
            self._patience.begin()
            logger.warning(
                "%s waited %g s for %s, which is all that a display allows. Running requests are recomputed, and the "
                "next %d steps run without graphs, more slowly. Check whether other programs have the disk or the CPU.",
                self._memory.gauge.card, mailbox.PATIENCE_SECONDS, lane.late_part, self._patience.num_steps,
            )  # fmt: skip
        lane.resume()

    def _note_failure(self, error: torch.OutOfMemoryError) -> None:
        if self._attempt is None:
            raise error
        self._failed_attempt = self._attempt
        self._failures_in_a_row += 1
        logger.warning(
            "%s ran out of memory in a step. The expert cache shrinks, and running requests are recomputed. (%.160s)",
            self._memory.gauge.card, str(error),
        )  # fmt: skip

    def _recover(self) -> None:
        self.forget_partial_step()
        self._drop_blocks()  # the scheduler is about to
        self._memory.recover()
        time.sleep(0.1 * min(2 ** (self._failures_in_a_row - 1) - 1, 50))  # another program may soon let go

    def _drop_blocks(self) -> None:
        if self.transfers:
            self.transfers.abandon()
        self.kv.keep_only([])

    def _skip(self, step: SchedulerOutput) -> Any:
        """Run nothing, but let the runner forget the requests that have ended."""
        endings = SchedulerOutput.make_empty()
        endings.finished_req_ids, endings.preempted_req_ids = step.finished_req_ids, step.preempted_req_ids
        if self._runtime.pictures:
            self._runtime.pictures.forget_ended(step)
        output = self._stock.execute(endings)
        return None if step.total_num_scheduled_tokens else output


def _failure() -> StepOutput:
    return StepOutput(req_ids=[], has_failed=True)
