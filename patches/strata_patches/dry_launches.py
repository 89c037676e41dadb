"""Run code with its Triton launches left out, to learn which kernels it needs before any of them is compiled.

Triton compiles each kernel at its first launch, one after another. Its own pool is of threads, which share the GIL.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton.compiler import ASTSource
from triton.runtime import Autotuner, JITFunction, OutOfResources
from vllm import envs
from vllm.v1.sample.ops import topk_topp_triton

from strata_patches.replace import swapped

_INDEX_TYPES = (torch.int32, torch.int64, torch.bool)


@dataclass(frozen=True)
class MissingKernel:
    """One that Triton's cache on disk lacks."""

    compile: Callable[[], None]  # into that cache; it does not call CUDA
    load: Callable[[], None]


class _NotOnDisk(Exception):
    pass


@contextmanager
def noting_missing(missing: dict[Any, MissingKernel]) -> Iterator[None]:
    """Kernels that are on disk are loaded, and the others are added to `missing`. None is launched.

    Torch's own kernels do run, on what ours would have written. So new tensors are zeros, which any index may be.
    """
    stock_run, stock_compile, stock_tune = JITFunction.run, JITFunction._do_compile, Autotuner.run

    def run(self: JITFunction, *args: Any, warmup: bool, **kwargs: Any) -> Any:
        if not self.device_caches and self.module.startswith("vllm."):
            _ignore_alignment_of_indices(self, dict(zip(self.arg_names, args, strict=False)) | kwargs)
        return stock_run(self, *args, warmup=True, **kwargs)

    def load_or_note(self: JITFunction, key: str, *specialization: Any) -> Any:
        def load() -> Any:
            kernel = stock_compile(self, key, *specialization)
            if device == triton.runtime.driver.active.get_current_device():
                with suppress(OutOfResources):  # raised again if it is ever launched
                    kernel._init_handles()
            return kernel

        signature, device, constexprs, options, attrs, _ = specialization
        if (self, device, key) in missing:
            return None
        try:
            with swapped(ASTSource, "make_ir", refuse):
                return load()
        except _NotOnDisk:
            source, target = ASTSource(self, signature, constexprs, attrs), self.device_caches[device][2]
            missing[self, device, key] = MissingKernel(lambda: _compile(source, target, options), load)
            return None

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise _NotOnDisk

    def run_unless_tuning(self: Autotuner, *args: Any, **kwargs: Any) -> Any:
        return stock_tune(self, *args, **kwargs) if len(self.configs) == 1 else None  # it would time nothing

    with (
        swapped(JITFunction, "run", run),
        swapped(JITFunction, "_do_compile", load_or_note),
        swapped(Autotuner, "run", run_unless_tuning),
        swapped(envs, "VLLM_TRITON_JIT_WARMUP_NUM_THREADS", 1),
        swapped(topk_topp_triton, "capacity", lambda *args: 1),  # it would read the compiled kernel, to size a launch
        zeroed_tensors(),
    ):
        yield


@contextmanager
def zeroed_tensors() -> Iterator[None]:
    with (
        swapped(torch, "empty", torch.zeros),
        swapped(torch, "empty_like", torch.zeros_like),
        swapped(torch.Tensor, "new_empty", torch.Tensor.new_zeros),
    ):
        yield


def _compile(source: ASTSource, target: Any, options: Any) -> None:
    kernel = triton.compile(source, target=target, options=vars(options))
    triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)  # Triton 3.6 builds one for each, with gcc


def _ignore_alignment_of_indices(function: JITFunction, arguments: dict[str, Any]) -> None:
    """vLLM slices its vectors of indices by request, so each mix of requests would compile a kernel of its own."""
    for parameter in function.params:
        value = arguments.get(parameter.name)
        if isinstance(value, torch.Tensor) and value.ndim == 1 and value.dtype in _INDEX_TYPES:
            parameter.do_not_specialize_on_alignment = True
