"""What surrounds a request's steps: the other stages, saved conversations, the drafts' account, and the monitor."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput

from strata_vllm.drafting.verdicts import Verdicts
from strata_vllm.engine.messages import PendingOutput, StepNotes, StepOutput
from strata_vllm.engine.runtime import OnCard, Runtime
from strata_vllm.engine.steps import Steps
from strata_vllm.engine.summary import describe_plan
from strata_vllm.experts.lanes.host import WaitRanOut
from strata_vllm.layers.ngram_read_ahead import NgramHash, NgramReadAhead
from strata_vllm.memory.guard import Guard
from strata_vllm.memory.ram_guard import RamGuard
from strata_vllm.memory.ram_kv.store import kv_samples
from strata_vllm.monitoring.card_probe import CardProbe
from strata_vllm.monitoring.host_probe import CpuProbe
from strata_vllm.monitoring.monitor import Monitor, Probe
from strata_vllm.spec import metrics
from strata_vllm.spec.metrics import Sample
from strata_vllm.stages import peers


class Serving:
    """Make it once warm-up is over. From then on, a stage's steps go through the others."""

    def __init__(self, runtime: Runtime, steps: Steps) -> None:
        stock, weights, compute, stage = runtime.stock, runtime.weights, runtime.compute, runtime.stage
        self._runtime, self._steps, self._transfers = runtime, steps, steps.transfers
        self._verdicts = self._read_ahead = self._guard = None
        if stock.runner.is_last_pp_rank:
            self._verdicts = Verdicts(stock.config.num_speculative_tokens, stock.speculator)
        if weights.row_requests:
            hashed = vars(stock.config.model_config.hf_text_config)
            ngram_hash = NgramHash.of(stock.runner.get_model().named_buffers(), hashed)
            self._read_ahead = NgramReadAhead(weights.row_requests.reader, ngram_hash)
        probe: Probe
        plan, labels = describe_plan(runtime), {"stage": str(stock.worker.rank)}
        if isinstance(compute, OnCard):
            runtime.host.keep_saving_profile(compute.experts.cache.count_uses)
            others = _pinned_by_other_stages(runtime)
            ram_guard = RamGuard(compute.memory.tiers, lambda: others + runtime.host.pinned_file_bytes())
            self._guard, labels["gpu"] = Guard(compute.driver, compute.memory, ram_guard), plan["gpu"]
            dense_bytes = runtime.assignment.dense_bytes
            probe = CardProbe(compute.driver, compute.experts, compute.memory, weights.host, dense_bytes, plan)
        else:
            runtime.host.keep_saving_profile(compute.uses.copy)
            probe = CpuProbe(compute, runtime.host.store, weights.host, plan)
        if stage:
            stage.connect(weights.host)
        labels = labels if stage else {}
        if runtime.launch.is_replica:
            labels["replica"] = str(stock.config.parallel_config.data_parallel_index)
        self._monitor = Monitor(probe, self._samples, labels, lambda: bool(stage and stage.is_waiting))

    def execute(self, step: SchedulerOutput) -> Any:
        runtime, steps, transfers = self._runtime, self._steps, self._transfers
        num_tokens, speculator = step.total_num_scheduled_tokens, runtime.stock.speculator
        if speculator and (notes := StepNotes.of(step)):
            speculator.notes = notes.drafts
        if self._read_ahead:
            self._read_ahead.follow(step)
        steps.begin(step)
        if num_tokens:
            self._monitor.step_began()
            if transfers:
                transfers.step_began()
            runtime.host.watch.check()
        output = steps.run(step)
        if runtime.stage and runtime.stage.is_ahead and not steps.confirm(step):
            output = steps.run(step)
        if transfers and step.kv_connector_metadata:
            transfers.start(step.kv_connector_metadata, steps.has_failed)
        if not num_tokens:
            if transfers:
                transfers.wait_if_idle()
            return transfers.report(output) if transfers else output
        if runtime.stage:
            runtime.stage.pass_on(steps.has_failed, steps.headroom(), runtime.check_sources)
        if runtime.host.trace and runtime.stock.runner.execute_model_state is not None:
            torch.accelerator.synchronize()
            runtime.host.trace.write_step(num_tokens)
        return output

    def sample(self, grammar_output: Any) -> Any:
        runtime, stage = self._runtime, self._runtime.stage
        state = runtime.stock.runner.execute_model_state
        read_verdicts = self._verdicts.expect(state.input_batch) if self._verdicts and state else None
        del state  # it holds the step's tensors, which a step that runs out of memory must give up
        upstream_headroom = stage.upstream_headroom if stage else ()

        def finish(output: ModelRunnerOutput) -> ModelRunnerOutput:
            with suppress(WaitRanOut):  # if that spoiled this step, its output says so already
                runtime.check_sources()
            self._monitor.step_ended()
            if output is not None:
                output = StepOutput.of(output)
                output.headroom = [*upstream_headroom, *self._steps.headroom()]
                output.verdicts = read_verdicts(output) if read_verdicts else ()
                output.has_held = has_held
            return self._transfers.report(output) if self._transfers else output

        output = self._steps.sample(grammar_output)
        has_held = runtime.stock.speculator.has_held if runtime.stock.speculator else None
        if stage:
            stage.answer(self._steps.has_failed)
            if stage.is_last and not self._steps.has_failed:
                self._steps.guess()
        return PendingOutput(output, finish) if isinstance(output, AsyncModelRunnerOutput) else finish(output)

    def stop(self) -> None:
        if self._guard:
            self._guard.stop()
        if self._transfers:
            self._transfers.close()
        self._monitor.stop()
        self._runtime.host.profile.stop()

    def _samples(self) -> Iterator[Sample]:
        if self._verdicts:
            yield from self._verdicts.samples()
        if self._guard:
            yield metrics.RAM_SHED.sample(self._guard.ram.shed_bytes)
        stage, is_first_stage = self._runtime.stage, self._runtime.stock.worker.rank == 0
        for outcome in ("kept", "discarded") * is_first_stage:
            yield metrics.OVERLAPS.sample(stage.overlaps[outcome] if stage else 0, outcome=outcome)
        yield from self._steps.mover.samples(is_first_stage)
        yield from kv_samples(self._steps.ram_kv)
        if self._transfers:
            yield from self._transfers.samples(is_first_stage)


def _pinned_by_other_stages(runtime: Runtime) -> int:
    """Bytes of files, on this machine. Every stage must call it."""
    if not runtime.stage:
        return 0
    own = runtime.host.pinned_file_bytes()
    by_stage = zip(runtime.launch.stages, peers.gather(own), strict=True)
    return sum(num_bytes for stage, num_bytes in by_stage if stage.node == runtime.assignment.node) - own
