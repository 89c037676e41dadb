"""On a vLLM release that Strata does not support, refuse `LLM(additional_config={"strata": ...})`.

vLLM ignores keys that it does not know, and would try to load the whole model into VRAM.
"""

from typing import Any

from vllm.engine.arg_utils import EngineArgs

from strata_patches.replace import PatchError, replace


def apply(key: str, message: str) -> None:
    @replace(EngineArgs, "create_engine_config")
    def create_engine_config(stock: Any, self: EngineArgs, *args: Any, **kwargs: Any) -> Any:
        if key in (self.additional_config or {}):
            raise PatchError(message)
        return stock(self, *args, **kwargs)
