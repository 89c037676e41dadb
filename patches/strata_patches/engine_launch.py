"""Say when the engine's process has been launched, and so has its own copy of the environment."""

from collections.abc import Callable
from typing import Any

from vllm.v1.engine.utils import CoreEngineProcManager

from strata_patches.replace import replace


def apply(on_launched: Callable[[], None]) -> None:
    @replace(CoreEngineProcManager, "__init__", expects=("local_engine_count",))
    def launch(stock: Any, *args: Any, **kwargs: Any) -> None:
        try:
            stock(*args, **kwargs)
        finally:
            on_launched()
