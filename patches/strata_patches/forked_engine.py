"""Fork where vLLM would import itself again, in the engine and to inspect a model's class, unless CUDA has started.

vLLM's command line always spawns, since its test for CUDA sees only torch's use of it, and not another library's.
"""

import ctypes
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from vllm.model_executor.models import registry
from vllm.utils import system_utils

from strata_patches.replace import replace

_NOT_INITIALIZED = 3  # what every call of the driver returns before cuInit
_inherited: list[Callable[[], Any]] = []


def has_cuda_started() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _NOT_INITIALIZED


def apply() -> None:
    @replace(system_utils, "cuda_is_initialized")
    def is_initialized(stock: Any) -> bool:
        return stock() or has_cuda_started()

    @replace(registry, "_run_in_subprocess", expects=("fn",))
    def run_in_fork(stock: Any, fn: Callable[[], Any]) -> Any:
        if system_utils.get_mp_context().get_start_method() != "fork":
            return stock(fn)
        _inherited[:] = [fn]  # a lambda, which does not pickle
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            return pool.submit(_run_inherited).result()


def _run_inherited() -> Any:
    return _inherited[0]()
