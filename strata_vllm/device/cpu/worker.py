"""vLLM's CPU worker, able to run from the CUDA wheel."""

# isort: off
from vllm.v1.worker.cpu_worker import CPUWorker  # first: it stands in for CUDA's streams and events
# isort: on

from typing import Any

from strata_patches import (
    cpu_delta_net,
    cpu_linear,
    cpu_memory_binding,
    cpu_state_space,
    interpreter_bf16,
    interpreter_builtins,
)
from strata_vllm.device.cpu import delta_net, state_space


class PatchedCpuWorker(CPUWorker):
    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        cpu_memory_binding.apply()
        cpu_linear.apply()
        interpreter_bf16.apply()
        interpreter_builtins.apply()
        cpu_delta_net.apply(delta_net.run_layer)
        cpu_state_space.apply(state_space.convolve_next, state_space.scan, state_space.advance_next)
        super().__init__(vllm_config, *args, **kwargs)

    def _should_warm_up_model(self) -> bool:
        return False  # nothing is compiled
