"""Run a module of vLLM's on every card as on one that it has no special kernels for: with cuBLAS and Triton.

Float32 routers compile CuTe DSL kernels from Hopper on, and hyper-connections from Ampere on. They go by the card's
capability alone, whether or not that package is there, and those kernels cannot read packed weights.
"""

from importlib import import_module
from typing import Any

from vllm import platforms

from strata_patches.replace import require

ROUTER = "vllm.model_executor.layers.fused_moe.router.gate_linear"


class _BeforeHopper:
    def __getattr__(self, name: str) -> Any:
        return getattr(platforms.current_platform, name)

    def has_device_capability(self, capability: int) -> bool:
        return capability < 90

    def is_device_capability(self, capability: object) -> bool:
        return False

    is_device_capability_family = is_device_capability


def apply(module_name: str) -> None:
    module: Any = import_module(module_name)
    require(hasattr(module, "current_platform"), module_name)
    module.current_platform = _BeforeHopper()
