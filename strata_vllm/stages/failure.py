"""Ends a stage that fails. vLLM hears only the last stage's errors, and the others would wait for it."""

import functools
import os
from collections.abc import Callable
from typing import Any

from vllm.logger import init_logger

from strata_vllm.errors import StrataError
from strata_vllm.system import refusals

logger = init_logger(f"vllm.{__name__}")


def ends_a_stage_on_error(method: Callable[..., Any]) -> Callable[..., Any]:
    """For a worker's methods that other stages wait on. A lone worker raises as usual."""

    @functools.wraps(method)
    def guarded(worker: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(worker, *args, **kwargs)
        except Exception as error:
            if not worker.stage:
                raise
            name, is_ours = worker.assignment.describe(worker.rank), isinstance(error, StrataError)
            logger.error("The server stops, since %s cannot go on: %s", name, error, exc_info=not is_ours)
            refusals.report(f"{name[0].upper()}{name[1:]} cannot go on: {error}")
            os._exit(1)

    return guarded
