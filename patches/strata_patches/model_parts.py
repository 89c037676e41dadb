"""Give one of vLLM's model files other parts than those that it imports or defines.

Its classes name their attention, norms and kernels directly, and no setting chooses others.
"""

from importlib import import_module
from typing import Any

from strata_patches.replace import replace, require, swapped


def substitute(module_name: str, **parts: Any) -> Any:
    """Returns the module."""
    module = import_module(module_name)
    for name, part in parts.items():
        require(hasattr(module, name), f"{module_name}.{name}")
        setattr(module, name, part)
    return module


def skip_warm_up(model_class: type) -> None:
    """Its layers would have the kernels compiled that they no longer call."""

    @replace(model_class, "__init__", expects=("vllm_config",))
    def build(stock: Any, self: Any, *, vllm_config: Any, **kwargs: Any) -> None:
        with swapped(vllm_config.kernel_config, "enable_jit_warmup", False):
            stock(self, vllm_config=vllm_config, **kwargs)
