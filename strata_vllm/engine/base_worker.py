"""What Strata's workers share, with a GPU or without: loading the model, and being watched."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.gpu_worker import Worker

from strata_kernels import ggml
from strata_vllm.checkpoint import Checkpoint, open_checkpoint
from strata_vllm.engine.host_side import HostSide, ram_budget
from strata_vllm.engine.messages import PendingOutput
from strata_vllm.loading.weights import ModelWeights, RunExperts
from strata_vllm.memory.host import HostMemory
from strata_vllm.monitoring.monitor import Monitor
from strata_vllm.options.settings import CHECKPOINT_KEY, KEY, Settings


class StrataWorker(Worker, ABC):
    has_card: bool
    weights: ModelWeights
    host_side: HostSide
    monitor: Monitor | None = None  # once warm-up is over

    @property
    def settings(self) -> Settings:
        return Settings.parse(self.vllm_config.additional_config[KEY])

    @abstractmethod
    def _host_memory(self) -> HostMemory: ...

    @abstractmethod
    def _expert_runner(self) -> RunExperts: ...

    def load_model(self, **kwargs: Any) -> None:
        settings, checkpoint = self.settings, open_checkpoint(self.vllm_config.additional_config[CHECKPOINT_KEY])
        if settings.libggml:
            ggml.use_build(settings.libggml)
        budget = ram_budget(checkpoint, settings, self._other_ram_bytes(checkpoint))
        self.weights = ModelWeights(checkpoint, self._host_memory(), self.device, budget)
        self.vllm_config.quant_config.weights = self.weights
        super().load_model(**kwargs)
        self.host_side = HostSide(self.weights, self.get_model(), settings, self.vllm_config, self.has_card)
        run, trace = self._expert_runner(), self.host_side.trace

        def run_and_record(layer: int, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
            assert trace is not None
            trace.record(layer, ids)
            return run(layer, x, ids, weights)

        self.weights.run_experts = run_and_record if trace else run

    def execute_model(self, step: SchedulerOutput) -> Any:
        num_tokens = step.total_num_scheduled_tokens
        if not (self.monitor and num_tokens):
            return self._execute(step)
        self.monitor.step_began()
        self.host_side.watch.check()
        output = self._execute(step)
        if self.host_side.trace and self.model_runner.execute_model_state is not None:
            torch.accelerator.synchronize()
            self.host_side.trace.write_step(num_tokens)
        return output

    def sample_tokens(self, grammar_output: Any) -> Any:
        output = self._sample(grammar_output)
        return (
            PendingOutput(output, self._finish) if isinstance(output, AsyncModelRunnerOutput) else self._finish(output)
        )

    def shutdown(self) -> None:
        if self.monitor:
            self.monitor.stop()
            self.host_side.profile.stop()
        super().shutdown()

    def _other_ram_bytes(self, checkpoint: Checkpoint) -> int:
        """What the model takes in RAM besides experts and the embedding."""
        return 0

    def _execute(self, step: SchedulerOutput) -> Any:
        return super().execute_model(step)

    def _sample(self, grammar_output: Any) -> Any:
        return super().sample_tokens(grammar_output)

    def _finish(self, output: ModelRunnerOutput) -> ModelRunnerOutput:
        self.host_side.watch.check()
        if self.monitor:
            self.monitor.step_ended()
        return output
