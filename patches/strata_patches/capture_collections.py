"""Collect garbage once around the capture of CUDA graphs, and only among new objects.

vLLM thaws its frozen heap to collect all of it after each capture, which takes a second. It has no setting for that.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vllm.v1.worker.gpu import model_runner

from strata_patches.replace import replace


def apply() -> None:
    @replace(model_runner, "freeze_gc_for_cudagraph_capture")
    @contextmanager
    def pause_collector(stock: Any) -> Iterator[None]:
        gc.collect()
        gc.disable()  # a finalizer that calls CUDA would spoil a capture
        try:
            yield
        finally:
            gc.enable()
