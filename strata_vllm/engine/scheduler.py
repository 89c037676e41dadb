"""vLLM's scheduler, following the worker: the chunk it can afford, steps it could not run, and drafts."""

import time
from collections.abc import Callable
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from vllm.logger import init_logger
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from strata_patches import split_pool
from strata_vllm.drafting import method
from strata_vllm.drafting.guide import DraftGuide
from strata_vllm.drafting.lengths import even_out
from strata_vllm.drafting.spare_states import SpareStates
from strata_vllm.engine.continuing import ContinuingScheduler
from strata_vllm.engine.messages import StepNotes, StepOutput, added_blocks
from strata_vllm.engine.running_ahead import RunningAhead
from strata_vllm.engine.sharing import Sharing
from strata_vllm.engine.step_budget import StepBudget
from strata_vllm.memory.ram_kv.shape import BlockSplit

logger = init_logger(f"vllm.{__name__}")

MAX_FAILURES_IN_A_ROW = 8


class SyncStrataScheduler(ContinuingScheduler):
    max_num_scheduled_tokens: int
    max_num_active_reqs: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._budget = StepBudget(self.vllm_config, self.kv_cache_config, self.num_mark_blocks)
        self._sharing = Sharing(self.parallel_config.pipeline_parallel_size)
        self._attempt = 0
        self._failures: dict[str, int] = {}  # by request, since it last produced a token
        self.drafts: DraftGuide | None = None
        if method.is_in_use(self.vllm_config.speculative_config):
            self.follow(DraftGuide(self.vllm_config))

    def follow(self, drafts: DraftGuide) -> None:
        self.drafts, self.dynamic_sd_lookup = drafts, drafts.lengths
        self._spare_states = SpareStates(self.kv_cache_manager, drafts.lengths.most)
        self._ahead = RunningAhead(self.vllm_config, self.kv_cache_manager, drafts.lengths.most)

    def meet_workers(self, ask: Callable[..., list[Any]], wake: Callable[[], None]) -> None:
        """Before the first step. Each step's output then brings their headroom."""
        self._budget.headroom = list(chain(*ask("headroom")))
        if splits := list(chain(*ask("block_split"))):
            self.split_blocks(BlockSplit(*map(max, zip(*splits, strict=True))))
        self.open_ram_cache(ask, wake)

    def split_blocks(self, split: BlockSplit) -> None:
        split_pool.apply(self, split.group, split.first)
        self._budget.weigh_by(split.on_card)

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        if self.drafts:
            even_out(self.running)
            self.drafts.before(self.running, self._ahead.is_possible and self.get_request_counts() == (1, 0))
        waiting = self._next_in_line()
        cached, has_swapped = self.prepare_for(waiting, self._budget.chunk)
        if has_swapped:
            self._budget.keep_only(self.retention.kept_blocks())
        step, is_replies_turn = self._schedule_within_limits(waiting, cached, throttle_prefills)
        moves, has_trimmed = self.finish_step(step)
        is_only_step = all(
            request.request_id in step.num_scheduled_tokens and not request.is_prefill_chunk for request in self.running
        )
        kept = self.retention.kept_blocks() if has_swapped or has_trimmed else None
        notes = StepNotes(self._attempt, kept, is_only_step=is_only_step, moves=moves, keeps_loan=is_replies_turn)
        if self.drafts:
            drafts, running = self.drafts.notes(step, self.requests), [request.request_id for request in self.running]
            spare, woken = self._spare_states.after(step, running, drafts.makes_guess or drafts.checks_guess)
            notes = replace(notes, spare_blocks=spare, woken_blocks=woken, drafts=drafts)
            notes = replace(notes, state_saves=self._ahead.state_saves(step, notes, self.requests))
        notes.attach(step)
        if notes.kept_blocks is not None:
            self._budget.keep_only(notes.kept_blocks)
        self._budget.use(added_blocks(step))
        return step

    def update_from_output(self, step: SchedulerOutput, output: ModelRunnerOutput) -> dict[int, EngineCoreOutputs]:
        hopeless: list[Request] = []
        self._sharing.note_answer()
        if isinstance(output, StepOutput):
            if self.drafts and step.num_scheduled_tokens:
                were_copied = step.strata_notes.drafts.checks_repeats
                self.drafts.lengths.observe(step, output.verdicts, were_copied, output.has_held)
            if output.headroom:
                self._budget.headroom = output.headroom
            if step.strata_notes.attempt == self._attempt:
                if output.has_failed:
                    hopeless = self._start_again(step)
                elif self.turns and step.num_scheduled_tokens:
                    self.turns.parking.prove(step.strata_notes.moves.num_parked)
            for request_id, tokens in zip(output.req_ids, output.sampled_token_ids, strict=False):
                if tokens:
                    self._failures.pop(request_id, None)
        outputs = super().update_from_output(step, output)
        for request in hopeless:
            ending = EngineCoreOutput(request.request_id, [], finish_reason=request.get_finished_reason())
            outputs.setdefault(request.client_index, EngineCoreOutputs()).outputs.append(ending)
        return outputs

    def _try_schedule_encoder_inputs(
        self, request: Request, num_computed_tokens: int, num_new_tokens: int, budget: int, **options: Any
    ) -> tuple[list[int], int, int, list[int], list[int]]:
        """The worker reads a picture when a step reaches it, so a picture neither cuts a chunk nor waits."""
        return [], num_new_tokens, budget, [], []

    @property
    def _num_seated(self) -> int:
        return len(self.running) + self.num_waiting_for_streaming_input

    def _next_in_line(self) -> list[Request]:
        waiting = chain(self.kv_holding_waiting, self.waiting, self.async_kv_waiting)
        return list(islice(waiting, max(0, self.max_num_active_reqs - self._num_seated)))

    def _schedule_within_limits(
        self, waiting: list[Request], cached: dict[Request, int], is_throttled: bool
    ) -> tuple[SchedulerOutput, bool]:
        """Those of memory, and of the replies' share. Also returns whether prompts were made to wait."""

        def tokens_left(requests: list[Request]) -> list[int]:
            return [each.num_tokens - cached.get(each, each.num_computed_tokens) for each in requests]

        prompts = [request for request in self.running if request.is_prefill_chunk]
        replies = {each.request_id for each in self.running if not each.is_prefill_chunk}
        has_replies = not all(self._needs_no_more_steps(self.requests[name]) for name in replies)
        most, must_wait = self._sharing.before(has_replies, sum(tokens_left(prompts + waiting)))
        limits = self.max_num_scheduled_tokens, self.max_num_active_reqs
        num_tokens, num_joining = self._budget.allow(min(limits[0], most), tokens_left(prompts), tokens_left(waiting))
        self.max_num_scheduled_tokens, self.max_num_active_reqs = num_tokens, self._num_seated + num_joining
        self.prefill_capacity_bound = False  # or vLLM would not throttle while requests wait
        step = super().schedule(is_throttled or must_wait)
        self.max_num_scheduled_tokens, self.max_num_active_reqs = limits
        self._sharing.note_step(sum(count for name, count in step.num_scheduled_tokens.items() if name not in replies))
        return step, must_wait

    def _start_again(self, failed: SchedulerOutput) -> list[Request]:
        """Recompute every running request. Returns those given up on.

        Running the step again would advance recurrent state twice. The prefix cache goes too, since vLLM enters blocks
        there when it schedules them, before they are computed.
        """
        self._attempt += 1
        self._drop_blocks()
        self._failures = {
            name: self._failures.get(name, 0) + (name in failed.num_scheduled_tokens) for name in self.requests
        }
        hopeless = [self.requests[name] for name, count in self._failures.items() if count >= MAX_FAILURES_IN_A_ROW]
        if hopeless:
            logger.error("Ending %d requests that ran out of VRAM %d times.", len(hopeless), MAX_FAILURES_IN_A_ROW)
            self.finish_requests([request.request_id for request in hopeless], RequestStatus.FINISHED_ERROR)
        return hopeless

    def _drop_blocks(self) -> None:
        """vLLM's `reset_prefix_cache` raises while a save or a restore holds a block."""
        while self.running:
            self._preempt_request(self.running.pop(), time.monotonic(), drop_stale_output=True)
        for request in self.waiting:  # one that was preempted may still be owed a step's output, and there is none
            request.drop_stale_output |= request.num_stale_output_tokens > 0
        for request in self.kv_holding_waiting:
            if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
                self._handle_failed_recving({request.request_id})  # its blocks go once the workers have let go
            else:
                self.kv_cache_manager.free(request)
                request.num_computed_tokens = 0
                self._refresh_queued_workload(request)
        pool = self.kv_cache_manager.block_pool
        pool.evict_blocks({block.block_id for block in pool.blocks})
        self._budget.keep_only([])
        if self.turns:
            self.turns.note_failure()


class AsyncStrataScheduler(SyncStrataScheduler, AsyncScheduler):
    pass
