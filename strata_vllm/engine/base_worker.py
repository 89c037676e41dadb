"""What Strata's workers share, with a GPU or without: loading the model, and being watched."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState
from vllm.v1.worker.gpu_worker import Worker
from vllm.v1.worker.mamba_utils import is_mamba_group

from strata_kernels.accept_drafts import accept_drafts
from strata_kernels.quants import ggml
from strata_patches import dropped_drafts, routing_forms, seeded_drafts
from strata_placement import estimates
from strata_placement.ledger import Headroom
from strata_vllm.conversations.transfers import Transfers
from strata_vllm.conversations.worker_side import open_transfers
from strata_vllm.device.host_memory import HostMemory
from strata_vllm.drafting import method
from strata_vllm.drafting.speculator import Speculator
from strata_vllm.drafting.verdicts import Verdicts
from strata_vllm.engine.host_side import HostSide
from strata_vllm.engine.messages import PendingOutput, StepNotes, StepOutput
from strata_vllm.engine.warmup.compilers import Compilers
from strata_vllm.engine.warmup.phases import phase
from strata_vllm.formats.file_watch import FileWatch
from strata_vllm.launch.drafting import drafting_bytes
from strata_vllm.launch.host_budgets import ram_budget
from strata_vllm.launch.model import reopen_model
from strata_vllm.launch.settings import KEY, Settings
from strata_vllm.layers.ngram_read_ahead import NgramHash, NgramReadAhead
from strata_vllm.layers.weights import ModelWeights, RunExperts
from strata_vllm.models.common.checkpoint import Checkpoint
from strata_vllm.monitoring.monitor import Monitor, Probe
from strata_vllm.spec.launch import Assignment, read_assignments
from strata_vllm.spec.metrics import Sample
from strata_vllm.stages import peers
from strata_vllm.stages.failure import ends_a_stage_on_error
from strata_vllm.stages.stage import Stage


class StrataWorker(Worker, ABC):
    has_card: bool
    weights: ModelWeights
    host_side: HostSide
    monitor: Monitor | None = None  # once warm-up is over
    _verdicts: Verdicts | None = None  # likewise
    stage: Stage | None = None  # if there are several, once the model is loaded
    transfers: Transfers | None = None  # with --strata-disk-cache, once the KV cache exists
    _read_ahead: NgramReadAhead | None = None  # on the stage that has the n-gram table
    _block_share = 1.0  # of a KV block of the whole model

    @property
    def settings(self) -> Settings:
        return Settings.parse(self.vllm_config.additional_config[KEY])

    @cached_property
    def assignments(self) -> list[Assignment]:
        return read_assignments(self.vllm_config.additional_config)

    @cached_property
    def compilers(self) -> Compilers:
        return Compilers()

    @property
    def assignment(self) -> Assignment:
        return self.assignments[self.rank]

    @property
    def is_alone(self) -> bool:
        """Whether it is the only stage."""
        return len(self.assignments) == 1

    @property
    def speculator(self) -> Speculator | None:
        speculator = self.model_runner.speculator
        return speculator if isinstance(speculator, Speculator) else None

    @abstractmethod
    def _host_memory(self) -> HostMemory: ...

    @abstractmethod
    def _expert_runner(self) -> RunExperts: ...

    def init_device(self) -> None:
        if not self.is_alone:
            peers.join(self, self.assignments)
        super().init_device()

    def load_model(self, **kwargs: Any) -> None:
        settings, chosen, assignment = self.settings, self.vllm_config.additional_config, self.assignment
        checkpoint = reopen_model(chosen, wants_draft=self.model_runner.is_last_pp_rank)
        watch = FileWatch(checkpoint.files_with_draft)
        if settings.libggml:
            ggml.use_build(settings.libggml)
        if self.is_alone:
            budget = ram_budget(checkpoint, settings, self._other_ram_bytes(checkpoint))
        else:
            budget, checkpoint = assignment.ram_budget, replace(checkpoint, dense_bytes=assignment.dense_bytes)
        self.weights = ModelWeights(checkpoint, self._host_memory(), self.device, budget)
        self.vllm_config.quant_config.weights = self.weights
        part = None if self.is_alone else assignment
        routing_forms.apply()
        with phase("Loading the weights"):
            self._before_loading()
            super().load_model(**kwargs)
            self.host_side = HostSide(
                self.weights, self.get_model(), settings, self.vllm_config, self.has_card, watch, part
            )
        if checkpoint.gguf and (row_requests := self.weights.row_requests):
            self._read_ahead = NgramReadAhead(row_requests.reader, NgramHash.of(checkpoint.gguf))
        if part:
            self.stage = Stage(self.assignments, self.rank, self.model_runner, self.host_side.team)
            self._pp_transport = self.stage.hidden_states
        run, trace, num_trunk_layers = self._expert_runner(), self.host_side.trace, self.weights.num_trunk_layers
        run_draft = self.speculator.for_wanted_rows(run) if self.speculator else run
        seeded_drafts.apply(accept_drafts)
        if method.is_in_use(self.vllm_config.speculative_config):
            dropped_drafts.apply()

        def run_layer(layer: int, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
            if layer >= num_trunk_layers:
                return run_draft(layer, x, ids, weights)
            if trace:
                trace.record(layer, ids)
            return run(layer, x, ids, weights)

        self.weights.run_experts = run_layer

    def conversation_bytes(self, checkpoint: Checkpoint, num_tokens: int) -> int:
        """What the KV cache should hold, for requests that share `num_tokens`."""
        value_bytes = estimates.kv_value_bytes(self.cache_config.cache_dtype, self.model_config.dtype.itemsize)
        sizes = num_tokens, self.scheduler_config.max_num_seqs, value_bytes
        wanted = estimates.conversations_bytes(checkpoint.config, *sizes)
        if method.is_in_use(self.vllm_config.speculative_config):
            wanted += drafting_bytes(checkpoint.config, self.vllm_config.num_speculative_tokens, *sizes)
        return round(self._block_share * (self.cache_config.kv_cache_memory_bytes or wanted))

    def set_block_share(self, shares: list[float]) -> None:
        self._block_share = shares[self.rank]

    def rehearse_stock_warm_up(self) -> None:
        """The steps with which vLLM compiles its own kernels, and those that get graphs."""

    def headroom(self) -> list[Headroom]:
        """Its card's, if it has one."""
        return []

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        state = self.model_runner.model_state
        if self.stage and isinstance(state, MambaHybridModelState):
            # vLLM sets about saving recurrent state even on a stage that has none, and fails.
            groups = kv_cache_config.kv_cache_groups
            state.prefix_caching &= any(group.layer_names and is_mamba_group(group) for group in groups)
        super().initialize_from_config(kv_cache_config)
        if self.settings.disk_cache:
            self.transfers = open_transfers(self.model_runner, self._check_sources)

    @ends_a_stage_on_error
    def execute_model(self, step: SchedulerOutput) -> Any:
        num_tokens = step.total_num_scheduled_tokens
        if self.speculator and (notes := StepNotes.of(step)):
            self.speculator.least_confidence = notes.least_confidence
        if self._read_ahead and self.monitor:
            self._read_ahead.follow(step)
        if self.stage:
            self._begin_stage_step(self.stage, step)
        if not (self.monitor and num_tokens):
            output = self._execute(step)
            self._start_transfers(step)
            if not (self.transfers and self.monitor):
                return output
            self.transfers.wait_if_idle()
            return self.transfers.report(output)
        self.monitor.step_began()
        if self.transfers:
            self.transfers.step_began()
        self.host_side.watch.check()
        output = self._execute(step)
        self._start_transfers(step)
        if self.stage:
            self.stage.pass_on(self._has_failed, self.headroom(), self._check_sources)
        if self.host_side.trace and self.model_runner.execute_model_state is not None:
            torch.accelerator.synchronize()
            self.host_side.trace.write_step(num_tokens)
        return output

    @ends_a_stage_on_error
    def sample_tokens(self, grammar_output: Any) -> Any:
        state = self.model_runner.execute_model_state
        read_verdicts = self._verdicts.expect(state.input_batch) if self._verdicts and state else None
        del state  # it holds the step's tensors, which a step that runs out of memory must give up
        upstream_headroom = self.stage.upstream_headroom if self.stage else ()

        def finish(output: ModelRunnerOutput) -> ModelRunnerOutput:
            output = self._finish(output)
            if output is not None:
                output = StepOutput.of(output)
                output.headroom = [*upstream_headroom, *self.headroom()]
                output.verdicts = read_verdicts(output) if read_verdicts else ()
            return self.transfers.report(output) if self.transfers else output

        output = self._sample(grammar_output)
        if self.stage and self.monitor:
            self.stage.answer(self._has_failed)
        return PendingOutput(output, finish) if isinstance(output, AsyncModelRunnerOutput) else finish(output)

    def shutdown(self) -> None:
        if self.transfers:
            self.transfers.close()
        if self.monitor:
            self.monitor.stop()
            self.host_side.profile.stop()
        super().shutdown()

    def _start_monitor(self, probe: Probe) -> Monitor:
        """Ends warm-up. From here on, a stage's steps go through the others."""
        if self.model_runner.is_last_pp_rank:
            self._verdicts = Verdicts(self.vllm_config.num_speculative_tokens, self.speculator)
        if not (stage := self.stage):
            return Monitor(probe, self._more_samples)
        stage.connect(self.weights.host)
        return Monitor(probe, self._more_samples, self._stage_labels(), lambda: stage.is_waiting)

    def _more_samples(self) -> Iterator[Sample]:
        if self._verdicts:
            yield from self._verdicts.samples()
        if self.transfers:
            yield from self.transfers.samples(is_first_stage=self.rank == 0)

    def _start_transfers(self, step: SchedulerOutput) -> None:
        if self.transfers and step.kv_connector_metadata:
            self.transfers.start(step.kv_connector_metadata, self._has_failed)

    def _stage_labels(self) -> dict[str, str]:
        return {"stage": str(self.rank)}

    @property
    def _has_failed(self) -> bool:
        """Whether the step is one that will be recomputed."""
        return False

    def _begin_stage_step(self, stage: Stage, step: SchedulerOutput) -> None:
        stage.begin(step)

    def _check_sources(self) -> None:
        """Raises if what a step computed from may have been wrong. Call before its result is used."""
        self.host_side.watch.check()

    def _before_loading(self) -> None:
        """Start what can go on beside it."""

    def _other_ram_bytes(self, checkpoint: Checkpoint) -> int:
        """What the model takes in RAM besides experts and the embedding."""
        return 0

    def _execute(self, step: SchedulerOutput) -> Any:
        return super().execute_model(step)

    def _sample(self, grammar_output: Any) -> Any:
        return super().sample_tokens(grammar_output)

    def _finish(self, output: ModelRunnerOutput) -> ModelRunnerOutput:
        self._check_sources()
        if self.monitor:
            self.monitor.step_ended()
        return output
