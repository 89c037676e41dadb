"""What Strata's workers share, with a GPU or without: loading the model, and being watched."""

from abc import ABC, abstractmethod
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.gpu_worker import Worker

from strata_vllm.checkpoint import open_checkpoint
from strata_vllm.engine.messages import PendingOutput
from strata_vllm.loading.weights import ModelWeights, RunExperts
from strata_vllm.memory.host import HostMemory
from strata_vllm.monitoring.monitor import Monitor
from strata_vllm.options.settings import CHECKPOINT_KEY, KEY, Settings


class StrataWorker(Worker, ABC):
    weights: ModelWeights
    monitor: Monitor | None = None  # once warm-up is over

    @property
    def settings(self) -> Settings:
        return Settings.parse(self.vllm_config.additional_config[KEY])

    @abstractmethod
    def _host_memory(self) -> HostMemory: ...

    @abstractmethod
    def _expert_runner(self) -> RunExperts: ...

    def load_model(self, **kwargs: Any) -> None:
        checkpoint = open_checkpoint(self.vllm_config.additional_config[CHECKPOINT_KEY])
        self.weights = self.vllm_config.quant_config.weights = ModelWeights(
            checkpoint, self._host_memory(), self.device
        )
        super().load_model(**kwargs)
        self.weights.run_experts = self._expert_runner()

    def execute_model(self, step: SchedulerOutput) -> Any:
        if self.monitor and step.total_num_scheduled_tokens:
            self.monitor.step_began()
        return self._execute(step)

    def sample_tokens(self, grammar_output: Any) -> Any:
        output = self._sample(grammar_output)
        return (
            PendingOutput(output, self._finish) if isinstance(output, AsyncModelRunnerOutput) else self._finish(output)
        )

    def shutdown(self) -> None:
        if self.monitor:
            self.monitor.stop()
        super().shutdown()

    def _execute(self, step: SchedulerOutput) -> Any:
        return super().execute_model(step)

    def _sample(self, grammar_output: Any) -> Any:
        return super().sample_tokens(grammar_output)

    def _finish(self, output: ModelRunnerOutput) -> ModelRunnerOutput:
        if self.monitor:
            self.monitor.step_ended()
        return output
