"""Capture CUDA graphs with less work around them. vLLM has no setting for either part.

It collects garbage before and after, and again once it has warmed up, each time over the whole heap. And it runs each
step through every layer before it captures it, though only to set up what the step's kernels need.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from vllm.v1.worker.gpu import model_runner
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

from strata_patches.replace import replace


def apply(shortened: Callable[[], AbstractContextManager[None]]) -> None:
    """A step inside `shortened()` may skip layers."""

    @replace(model_runner, "freeze_gc_for_cudagraph_capture")
    @contextmanager
    def pause_collector(stock: Any) -> Iterator[None]:
        gc.disable()  # a finalizer that calls CUDA would spoil a capture
        try:
            yield
        finally:
            gc.enable()

    @replace(CudaGraphManager, "_warmup_for_capture", expects=("forward_fn",))
    def warm_up(stock: Any, *args: Any) -> None:
        with shortened():
            stock(*args)
