"""Those of the doctor's checks that are quick and fatal, made before anything is downloaded or loaded."""

from collections.abc import Iterator

import pynvml

from strata_vllm.device import cards
from strata_vllm.errors import StrataError
from strata_vllm.launch.checks.finding import Finding, host, software
from strata_vllm.launch.settings import Settings

_NO_CARD = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)


def check_needs(settings: Settings) -> None:
    """Names every fault, so that one round of repairs is enough. None of these starts CUDA."""
    faults = [finding for finding in _examine(settings) if finding.is_fatal]
    if faults:
        raise StrataError(" ".join(f"{fault.topic}: {fault.fact}. {fault.advice}" for fault in faults))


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
