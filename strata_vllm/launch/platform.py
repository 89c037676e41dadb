"""Choosing Strata's CPU platform: only where there is no GPU, and only when Strata is asked for."""

import os

from strata_vllm.device.cards import visible_cards
from strata_vllm.device.cpu import START_METHOD
from strata_vllm.launch import version
from strata_vllm.launch.request import is_asked_on_command_line

_INHERITED = "STRATA_ON_CPU"


def select_platform() -> str | None:
    """vLLM asks while it is being imported. With no platform it cannot even build its parser."""
    if not (os.environ.get(_INHERITED) or (is_asked_on_command_line() and not visible_cards())):
        return None
    if not version.is_supported():
        version.refuse_when_asked()
    _set_environment()
    return "strata_vllm.device.cpu.platform.TrialPlatform"


def use_cpu() -> None:
    """`LLM(...)` asks for Strata only after vLLM has found no platform."""
    from strata_patches import late_platform
    from strata_vllm.device.cpu.platform import TrialPlatform

    if _INHERITED not in os.environ:
        os.environ[START_METHOD] = "spawn"  # a fork would keep a Triton that was imported without its interpreter
    _set_environment()
    late_platform.apply(TrialPlatform)


def _set_environment() -> None:
    os.environ[_INHERITED] = "1"
    os.environ["TRITON_INTERPRET"] = "1"  # vLLM's runner and sampler are Triton kernels
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # vLLM takes this as a reason for Triton to have no driver
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
