"""Let a scheduler ask the workers something before its first step. vLLM gives it no way to reach them."""

from typing import Any

from vllm.v1.engine.core import EngineCore

from strata_patches.replace import replace


def apply(method: str) -> None:
    """A scheduler that has this method is called there, with the executor's `collective_rpc`."""

    @replace(EngineCore, "_initialize_effective_attention_block_size")  # it follows the making of the scheduler
    def introduce(stock: Any, engine: EngineCore) -> None:
        stock(engine)
        if meet := getattr(engine.scheduler, method, None):
            meet(engine.model_executor.collective_rpc)
