"""vLLM's scheduler, following the worker: the chunk it can afford, steps it could not run, and drafts."""

import time
from collections.abc import Callable
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from vllm.logger import init_logger
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from strata_placement.ledger import Headroom
from strata_vllm.drafting import method
from strata_vllm.drafting.guide import DraftGuide
from strata_vllm.drafting.lengths import even_out
from strata_vllm.drafting.spare_states import SpareStates
from strata_vllm.engine.messages import StepNotes, StepOutput, added_blocks
from strata_vllm.engine.retention import Retention
from strata_vllm.engine.step_budget import StepBudget

logger = init_logger(f"vllm.{__name__}")

MAX_FAILURES_IN_A_ROW = 8


class SyncStrataScheduler(Scheduler):
    max_num_scheduled_tokens: int
    max_num_active_reqs: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._retention = Retention(self.kv_cache_manager.block_pool)
        self._budget = StepBudget(self.vllm_config, self.kv_cache_config)
        self._attempt = 0
        self._failures: dict[str, int] = {}  # by request, since it last produced a token
        self.drafts: DraftGuide | None = None
        if method.is_in_use(self.vllm_config.speculative_config):
            self.drafts = DraftGuide(self.vllm_config)
            self.dynamic_sd_lookup = self.drafts.lengths
            self._spare_states = SpareStates(self.kv_cache_manager, self.drafts.lengths.most)

    def meet_workers(self, ask: Callable[[str], list[list[Headroom]]]) -> None:
        """Before the first step. Each step's output then brings their headroom."""
        self._budget.headroom = list(chain(*ask("headroom")))

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        if self.drafts:
            even_out(self.running)
            self.drafts.before(self.running)
        limits = self.max_num_scheduled_tokens, self.max_num_active_reqs
        self.max_num_scheduled_tokens, self.max_num_active_reqs = self._affordable(*limits)
        step = super().schedule(*args, **kwargs)
        self.max_num_scheduled_tokens, self.max_num_active_reqs = limits
        is_due = self._retention.is_due(is_idle=not self.running)
        is_only_step = all(
            request.request_id in step.num_scheduled_tokens and not request.is_prefill_chunk for request in self.running
        )
        notes = StepNotes(self._attempt, self._retention.trim() if is_due else None, is_only_step=is_only_step)
        if self.drafts:
            spare, woken = self._spare_states.after(step, [request.request_id for request in self.running])
            drafts = self.drafts.notes(step, self.requests)
            notes = replace(notes, spare_blocks=spare, woken_blocks=woken, drafts=drafts)
        notes.attach(step)
        if notes.kept_blocks is not None:
            self._budget.keep_only(notes.kept_blocks)
        self._budget.use(added_blocks(step))
        return step

    def update_from_output(self, step: SchedulerOutput, output: ModelRunnerOutput) -> dict[int, EngineCoreOutputs]:
        hopeless: list[Request] = []
        if isinstance(output, StepOutput):
            if self.drafts and step.num_scheduled_tokens:
                self.drafts.lengths.observe(step, output.verdicts, step.strata_notes.drafts.checks_repeats)
            if output.headroom:
                self._budget.headroom = output.headroom
            if output.has_failed and step.strata_notes.attempt == self._attempt:
                hopeless = self._start_again(step)
            for request_id, tokens in zip(output.req_ids, output.sampled_token_ids, strict=False):
                if tokens:
                    self._failures.pop(request_id, None)
        outputs = super().update_from_output(step, output)
        for request in hopeless:
            ending = EngineCoreOutput(request.request_id, [], finish_reason=request.get_finished_reason())
            outputs.setdefault(request.client_index, EngineCoreOutputs()).outputs.append(ending)
        return outputs

    def _affordable(self, num_tokens: int, num_requests: int) -> tuple[int, int]:
        """The limits on the next step's tokens and running requests."""

        def tokens_left(request: Request) -> int:
            return request.num_tokens - request.num_computed_tokens

        num_running = len(self.running) + self.num_waiting_for_streaming_input
        waiting = chain(self.kv_holding_waiting, self.waiting, self.async_kv_waiting)
        num_tokens, num_joining = self._budget.allow(
            num_tokens,
            [tokens_left(request) for request in self.running if request.is_prefill_chunk],
            map(tokens_left, islice(waiting, max(0, num_requests - num_running))),
        )
        return num_tokens, num_running + num_joining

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

    def _free_request_blocks(self, request: Request) -> None:
        tables = self.kv_cache_manager.get_block_ids(request.request_id)
        self._retention.record(len({block for table in tables for block in table} - {0}))
        super()._free_request_blocks(request)


class AsyncStrataScheduler(SyncStrataScheduler, AsyncScheduler):
    pass
