"""Give the caller the reason why the engine did not start. vLLM only points to the log."""

from collections.abc import Callable
from typing import Any

from vllm.v1.engine import utils

from strata_patches.replace import replace


def apply(explain: Callable[[], Exception]) -> None:
    @replace(utils, "wait_for_engine_startup", expects=("launch",))
    def wait(stock: Any, *args: Any, **kwargs: Any) -> None:
        try:
            stock(*args, **kwargs)
        except RuntimeError:
            raise explain() from None
