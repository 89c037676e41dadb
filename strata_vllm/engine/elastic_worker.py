"""A worker whose steps get their memory from the expert cache, and survive running out of it or of patience."""

import time
from abc import abstractmethod
from contextlib import nullcontext
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExperts
from vllm.v1.attention.backends.utils import record_kv_cache_layout
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput

from strata_kernels.host import mailbox
from strata_patches import dry_launches, kv_allocation, paused_graphs, plain_hyper_connections
from strata_placement import estimates
from strata_placement.cost.calibration import LONG_PAIRS_PER_EXPERT
from strata_placement.ledger import Headroom
from strata_placement.sizes import MIB
from strata_vllm.device.cards import Card
from strata_vllm.device.driver import Driver
from strata_vllm.device.gauge import Gauge
from strata_vllm.device.host_memory import HostMemory
from strata_vllm.engine import startup
from strata_vllm.engine.base_worker import StrataWorker
from strata_vllm.engine.helper_cards import HelperCards, sizes_for
from strata_vllm.engine.messages import PendingOutput, StepNotes, StepOutput, added_blocks
from strata_vllm.engine.patience import Patience
from strata_vllm.engine.warmup import prompts
from strata_vllm.experts.cache import ExpertCache
from strata_vllm.experts.gpu_runner import GpuExperts
from strata_vllm.experts.lanes.host import HostLane, WaitRanOut
from strata_vllm.launch.settings import FUNDS_KEY
from strata_vllm.memory.guard import Guard
from strata_vllm.memory.kv_pages import KvPages
from strata_vllm.memory.manager import VramManager
from strata_vllm.monitoring.card_probe import CardProbe
from strata_vllm.stages.failure import ends_a_stage_on_error
from strata_vllm.stages.gauge import StageGauge
from strata_vllm.stages.hidden_states import FailedUpstream
from strata_vllm.stages.stage import Stage

logger = init_logger(f"vllm.{__name__}")

MIN_DECODE_TOKENS = 16
PROMPT_LOGPROB_ROWS = 1024  # vLLM scores a prompt this many tokens at a time
PINNED_MARGIN = 128 * MIB  # for all that is pinned after the weights, and as much again for saved conversations


class ElasticWorker(StrataWorker):
    has_card = True
    driver: Driver
    experts: GpuExperts
    memory: VramManager
    helper_cards: HelperCards
    _guard: Guard | None = None
    _probe: CardProbe | None = None
    _attempt: int | None = None  # of the step being run; None in warm-up
    _failed_attempt = -1
    _failures_in_a_row = 0
    _num_resumed = 0  # how often the card has given up on the host, and been set going again

    @abstractmethod
    def _open_card(self) -> Card: ...

    @abstractmethod
    def _open_driver(self) -> Driver: ...

    def _open_helper_driver(self, device_index: int) -> Driver:
        return Driver(torch.device("cuda", device_index))

    def init_device(self) -> None:
        own = self.assignment.card
        self._gauge = (Gauge if self.is_alone else StageGauge)(self._open_card(), own.cap if own else None)
        self.helper_cards = HelperCards(self.assignment.helpers, self._gauge, self.settings.cache)
        self._scoring_prompts: set[str] = set()
        self._patience = Patience()
        super().init_device()
        self.choose_kernels()
        self.driver = self._open_driver()

    def choose_kernels(self) -> None:
        """Where vLLM has no setting for the choice."""
        if getattr(self.model_config.hf_text_config, "hc_count", None):
            plain_hyper_connections.apply()

    def determine_available_memory(self) -> int:
        """The KV cache's capacity. It is address space: memory follows use."""
        return startup.conversation_capacity(self)

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        record_kv_cache_layout(self.cache_config, kv_cache_config.kv_cache_layout)
        layout = self.cache_config.get_resolved_kv_cache_layout()
        self.memory.kv = KvPages(
            self.driver, kv_cache_config, layout.is_block_compact and not layout.is_block_outermost
        )
        # In a rehearsal, vLLM's CUDA kernels read tables of indices that its Triton kernels have not filled.
        with kv_allocation.allocated_from(self.memory.kv.range.tensor), dry_launches.zeroed_tensors():
            super().initialize_from_config(kv_cache_config)

    @ends_a_stage_on_error
    def compile_or_warm_up_model(self) -> Any:
        self.experts.is_warming_up = True
        prompts.warm_up_prompts(self)
        if self.stage:
            self.stage.warm_up()
        times = super().compile_or_warm_up_model()
        self.experts.is_warming_up = False
        if self.experts.lane:
            self.driver.synchronize()
            self.experts.lane.resume()
        paused_graphs.apply(lambda: self.experts.is_patient)
        assert self.memory.kv is not None
        self.memory.kv.keep_only([])
        with self.stage.undisturbed() if self.stage else nullcontext():
            startup.deal_misses(self)
            startup.measure_helpers(self)
        self.memory.open(self.host_side.ranking)
        self.host_side.keep_saving_profile(self.experts.cache.count_uses)
        self.vllm_config.additional_config[FUNDS_KEY] = self.headroom()  # until a step's output says otherwise
        startup.log_plan(self)
        self.helper_cards.log(self._gauge)
        self._guard = Guard(self.driver, self.memory)
        self._probe = CardProbe(self.driver, self.experts, self.memory, self.weights, startup.describe_plan(self))
        self.monitor = self._start_monitor(self._probe)
        return times

    def headroom(self) -> list[Headroom]:
        return [self.memory.headroom] if self.memory.headroom else []

    def shutdown(self) -> None:
        if self._guard:
            self._guard.stop()
        super().shutdown()

    def forget_partial_step(self) -> None:
        """Clear what a forward pass that raised has left behind."""
        self.driver.synchronize()
        self.experts.helpers.forget_partial_step()
        self.model_runner.execute_model_state = None
        for module in (*self.get_model().modules(), *(self.speculator.model.modules() if self.speculator else ())):
            if isinstance(module, SharedExperts):
                module._output = [None] * len(module._output)

    def _host_memory(self) -> HostMemory:
        host = HostMemory(self.driver)
        host.keep_margin(PINNED_MARGIN * (2 if self.settings.disk_cache else 1))
        return host

    def _expert_runner(self) -> GpuExperts:
        settings, side = self.settings, self.host_side
        cache = ExpertCache(self.driver, side.store, settings.cache, self.weights.num_trunk_layers)
        max_decode_tokens = max([MIN_DECODE_TOKENS, *(self.compilation_config.cudagraph_capture_sizes or ())])
        lane = None
        if side.team or side.store.handle or self.weights.row_requests:
            max_tokens = max(max_decode_tokens, LONG_PAIRS_PER_EXPERT * side.store.num_experts // side.top_k)
            max_tokens = max(max_tokens, self.scheduler_config.max_num_seqs)  # the draft's layer has a row for each
            host, dtype = self.weights.host, self.model_config.dtype
            lane = HostLane(side.store, side.team, host, dtype, max_tokens, side.top_k, self.weights.row_requests)
            if self.stage:
                self.stage.wake_lane = lane.wake
        largest_chunk, dtype = self.scheduler_config.max_num_batched_tokens, self.model_config.dtype
        sizes = sizes_for(side.top_k, max_decode_tokens, largest_chunk)
        helpers = self.helper_cards.open(self._open_helper_driver, self.driver, cache, self.weights.host, dtype, sizes)
        self.experts = GpuExperts(self.driver, cache, max_decode_tokens, lane, side.routers, helpers)
        cost = estimates.prompt_cost(self.weights.checkpoint.config, cache.prefetch_layout.num_bytes)
        reserve = self.assignment.card.reserve if self.assignment.card else settings.reserve
        self.memory = VramManager(self.driver, self._gauge, self.experts, reserve, cost, largest_chunk)
        self.memory.helpers = self.helper_cards.memories
        return self.experts

    def _stage_labels(self) -> dict[str, str]:
        return super()._stage_labels() | {"gpu": self._gauge.card.label}

    def _begin_stage_step(self, stage: Stage, step: SchedulerOutput) -> None:
        notes = StepNotes.of(step)
        with self.memory.lock:
            if (failed_attempt := stage.begin(step)) is not None:
                self._failed_attempt = max(self._failed_attempt, failed_attempt)
            if notes and notes.attempt != (self._attempt or 0):
                self._drop_blocks()  # the scheduler has dropped every block, whichever stage failed

    def _execute(self, step: SchedulerOutput) -> Any:
        notes, kv = StepNotes.of(step), self.memory.kv
        assert kv is not None
        with self.memory.lock:
            if self.experts.lane and self.experts.lane.late_part:
                self._resume(self.experts.lane)
            self._attempt = notes.attempt if notes else None
            if notes and notes.kept_blocks is not None:
                kv.keep_only(notes.kept_blocks)
            kv.use(added_blocks(step))
            kv.spare(notes.spare_blocks if notes else ())
            if not self._has_failed:
                try:
                    self._make_room(step)
                    if self.experts.lane:
                        self.experts.lane.wake()
                    return super()._execute(step)
                except FailedUpstream:
                    self._failed_attempt = self._attempt or 0
                    return self._skip(step)
                except torch.OutOfMemoryError as error:
                    self._note_failure(error)
                self._recover()  # outside the handler, whose traceback holds the step's tensors
            return self._skip(step)

    def _sample(self, grammar_output: Any) -> Any:
        with self.memory.lock:
            if not self._has_failed:
                try:
                    output = super()._sample(grammar_output)
                    self._failures_in_a_row = 0
                    return self._unless_given_up(output)
                except torch.OutOfMemoryError as error:
                    self._note_failure(error)
                self._recover()
        return self._failure()

    def _unless_given_up(self, output: Any) -> Any:
        """Only once a step's output is there is it known whether the card waited for all that it needed."""
        lane, num_resumed = self.experts.lane, self._num_resumed
        if not (lane and self.model_runner.is_last_pp_rank):
            return output

        def judge(output: ModelRunnerOutput) -> ModelRunnerOutput:
            # In this order: another thread may be resuming, and it counts before it clears.
            return self._failure() if lane.late_part or num_resumed != self._num_resumed else output

        return PendingOutput(output, judge) if isinstance(output, AsyncModelRunnerOutput) else judge(output)

    def _failure(self) -> StepOutput:
        return StepOutput(req_ids=[], has_failed=True)

    def _check_sources(self) -> None:
        if self.experts.lane:
            self.experts.lane.check()
        super()._check_sources()

    def _finish(self, output: ModelRunnerOutput) -> ModelRunnerOutput:
        try:
            output = super()._finish(output)
        except WaitRanOut:  # if that spoiled this step, its output says so already
            if self.monitor:
                self.monitor.step_ended()
        return output

    @property
    def _has_failed(self) -> bool:
        return self._attempt is not None and self._attempt <= self._failed_attempt

    def _make_room(self, step: SchedulerOutput) -> None:
        self._scoring_prompts -= step.finished_req_ids
        for request in step.scheduled_new_reqs:
            if request.sampling_params and request.sampling_params.prompt_logprobs is not None:
                self._scoring_prompts.add(request.req_id)
        num_scored = sum(step.num_scheduled_tokens.get(name, 0) for name in self._scoring_prompts)
        is_scoring = self.model_runner.is_last_pp_rank and num_scored > self.experts.max_decode_tokens
        rows = min(num_scored, PROMPT_LOGPROB_ROWS) if is_scoring else 0
        logprob_bytes = rows * self.model_config.get_vocab_size() * 8  # the logits, and a float32 copy
        if self._probe and step.scheduled_new_reqs:
            self._probe.request_began()
        num_tokens, is_new = step.total_num_scheduled_tokens, bool(step.scheduled_new_reqs)
        num_decoded = len(step.num_scheduled_tokens) + sum(map(len, step.scheduled_spec_decode_tokens.values()))
        has_prompt = is_new or num_tokens > num_decoded
        self.experts.is_patient = self._patience.lasts
        if num_tokens and not has_prompt:
            self._patience.count_decode_step()
        self.memory.prepare(num_tokens, has_prompt, logprob_bytes)

    def _resume(self, lane: HostLane) -> None:
        """The card has given up on the host, so the steps that have been launched count as failed."""
        self.forget_partial_step()
        self.experts.forget_unanswered()
        self._num_resumed += 1
        if self._attempt is not None:
            self._failed_attempt = max(self._failed_attempt, self._attempt)
            self._drop_blocks()
            self._patience.begin()
            logger.warning(
                "%s waited %g s for %s, which is all that a display allows. Running requests are recomputed, and the "
                "next %d steps run without graphs, more slowly. Check whether other programs have the disk or the CPU.",
                self._gauge.card, mailbox.PATIENCE_SECONDS, lane.late_part, self._patience.num_steps,
            )  # fmt: skip
        lane.resume()

    def _note_failure(self, error: torch.OutOfMemoryError) -> None:
        if self._attempt is None or self._probe is None:
            raise error
        self._failed_attempt = self._attempt
        self._failures_in_a_row += 1
        self._probe.num_out_of_memory += 1
        logger.warning(
            "%s ran out of memory in a step. The expert cache shrinks, and running requests are recomputed. (%.160s)",
            self._gauge.card, str(error),
        )  # fmt: skip

    def _recover(self) -> None:
        self.forget_partial_step()
        self._drop_blocks()  # the scheduler is about to
        self.memory.recover()
        time.sleep(0.1 * min(2 ** (self._failures_in_a_row - 1) - 1, 50))  # another program may soon let go

    def _drop_blocks(self) -> None:
        assert self.memory.kv is not None
        if self.transfers:
            self.transfers.abandon()
        self.memory.kv.keep_only([])

    def _skip(self, step: SchedulerOutput) -> Any:
        """Run nothing, but let the runner forget the requests that have ended."""
        endings = SchedulerOutput.make_empty()
        endings.finished_req_ids, endings.preempted_req_ids = step.finished_req_ids, step.preempted_req_ids
        output = super()._execute(endings)
        return None if step.total_num_scheduled_tokens else output
