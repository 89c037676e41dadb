"""Ends a stage that fails. vLLM hears only the last stage's errors, and the others would wait for it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from vllm.logger import init_logger

from strata_vllm.errors import StrataError
from strata_vllm.stages.stage import Stage
from strata_vllm.system import refusals

logger = init_logger(f"vllm.{__name__}")


@contextmanager
def ending_on_error(stage: Stage | None) -> Iterator[None]:
    """Around work that other stages wait on. A lone worker, which has no `stage`, raises as usual."""
    try:
        yield
    except Exception as error:
        if not stage:
            raise
        name, is_ours = stage.name, isinstance(error, StrataError)
        logger.error("The server stops, since %s cannot go on: %s", name, error, exc_info=not is_ours)
        refusals.report(f"{name[0].upper()}{name[1:]} cannot go on: {error}")
        os._exit(1)
