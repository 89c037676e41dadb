"""The checks that a plan does not make, before anything is downloaded or loaded."""

import os
from collections.abc import Iterator
from pathlib import Path

import pynvml

from strata_kernels.quants import ggml
from strata_kernels.quants.types import F16
from strata_vllm.device import cards
from strata_vllm.errors import StrataError
from strata_vllm.experts.profile import read_profile
from strata_vllm.launch.checks import host, software
from strata_vllm.launch.checks.finding import Finding
from strata_vllm.launch.settings import Settings
from strata_vllm.spec.model import ModelSpec

_NO_CARD = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)


def check_needs(settings: Settings) -> None:
    """Names every fault, so that one round of repairs is enough. None of these starts CUDA."""
    faults = [finding for finding in _examine(settings) if finding.is_fatal]
    if faults:
        raise StrataError(" ".join(f"{fault.topic}: {fault.fact}. {fault.advice}" for fault in faults))


def check_files(spec: ModelSpec, settings: Settings) -> None:
    if settings.libggml:
        _check_libggml(settings.libggml)
    elif not ggml.has_avx2() and (settings.cpu_share or not cards.visible_cards()):
        raise StrataError("This CPU lacks AVX2, which the packaged libggml needs. Name your own with --strata-libggml.")
    if settings.disk_cache and any(layer.window_values for layer in spec.layers):
        raise StrataError("--strata-disk-cache cannot store this model's sliding windows. Leave the flag out.")
    if settings.profile:
        read_profile(settings.profile, (len(spec.expert_layers), spec.num_experts))
    if settings.trace and (os.path.lexists(settings.trace) or not os.access(settings.trace.parent, os.W_OK)):
        raise StrataError(f"--strata-trace: {settings.trace} must be a new file, in a folder that can be written to.")


def _check_libggml(path: Path) -> None:
    ggml.use_build(path)
    try:
        ggml.dot_product(F16, 1)
    except (OSError, AttributeError) as error:
        raise StrataError(
            f"--strata-libggml: {error}. Name a libggml-cpu.so with its libggml-base.so beside it."
        ) from error


def _examine(settings: Settings) -> Iterator[Finding]:
    if cards.visible_cards():
        yield from (software.check_driver(), software.check_compiler(), host.check_kernel_folder())
    elif not cards.WERE_ALL_HIDDEN and _is_driver_sick():  # or a card would sit idle beside a server on the CPU
        yield software.check_driver()
    yield host.check_state_folder(settings.state_dir)


def _is_driver_sick() -> bool:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return error.value not in _NO_CARD
    return False
