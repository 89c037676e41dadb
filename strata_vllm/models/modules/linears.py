"""vLLM's linear layers, as a module that runs on one card wants them."""

from dataclasses import dataclass
from typing import Any

from vllm.model_executor.layers.linear import MergedColumnParallelLinear, ReplicatedLinear


@dataclass(frozen=True)
class Linears:
    """Makes those of the module at `prefix`. They have no bias, and return one tensor."""

    quant_config: Any
    prefix: str

    def __call__(self, name: str, num_inputs: int, *num_outputs: int) -> Any:
        options = {"bias": False, "quant_config": self.quant_config, "prefix": f"{self.prefix}.{name}"}
        if len(num_outputs) > 1:
            return MergedColumnParallelLinear(num_inputs, list(num_outputs), return_bias=False, **options)
        return ReplicatedLinear(num_inputs, *num_outputs, return_bias=False, **options)

    def child(self, name: str) -> "Linears":
        return Linears(self.quant_config, f"{self.prefix}.{name}")
