"""vLLM, the NVIDIA driver, and what Triton builds with."""

import os
import shutil
import subprocess
import sysconfig
from importlib.metadata import version
from pathlib import Path

import pynvml
import torch

from strata_vllm.launch.checks.finding import Finding
from strata_vllm.launch.version import SUPPORTED, is_supported

_FIRST_DRIVERS = {12: 525, 13: 580}  # by CUDA's major version
_NVML_FIXES = {
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "The driver was updated while the old one was loaded. Reboot.",
    pynvml.NVML_ERROR_NO_PERMISSION: "Give your user access to /dev/nvidia*.",
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "Run `sudo modprobe nvidia`, and read `dmesg` if that fails.",
}


def check_vllm() -> Finding:
    if is_supported():
        return Finding("vLLM", version("vllm"))
    fact = f"{version('vllm')}, but Strata needs {SUPPORTED}x"
    return Finding("vLLM", fact, f"Run: pip install 'vllm=={SUPPORTED}*'", is_fatal=True)


def check_driver() -> Finding:
    try:
        pynvml.nvmlInit()
        release, cuda = pynvml.nvmlSystemGetDriverVersion(), pynvml.nvmlSystemGetCudaDriverVersion()
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            advice = (
                "If there is an NVIDIA card, install its driver (under WSL2, on Windows), or give Docker --gpus all."
            )
            return Finding("Driver", "none is installed", advice)
        return Finding("Driver", str(error), _NVML_FIXES.get(error.value, "Get `nvidia-smi` to work."), is_fatal=True)
    fact, built_for = f"{release}, for CUDA {cuda // 1000}.{cuda % 1000 // 10}", torch.version.cuda
    if built_for is None:
        advice = "Install vLLM in a new environment, so that it brings its own torch."
        return Finding("Driver", f"{fact}, but torch is built without CUDA", advice, is_fatal=True)
    if cuda // 1000 < (major := int(built_for.partition(".")[0])):  # within a major version, an older driver serves
        needed = f"driver {_FIRST_DRIVERS[major]}" if major in _FIRST_DRIVERS else f"a driver for CUDA {major}"
        advice = f"Install {needed} or newer (under WSL2, on Windows)."
        return Finding("Driver", f"{fact}, but torch is built for {built_for}", advice, is_fatal=True)
    return Finding("Driver", fact)


def check_compiler() -> Finding:
    """Triton compiles its driver module when a GPU is first used."""
    compiler = next(
        filter(None, map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])), None
    )
    if compiler is None:
        return Finding("Compiler", "none is found", "Triton needs one. Install gcc, or correct CC.", is_fatal=True)
    headers = Path(sysconfig.get_path("include", "posix_prefix"))
    if not (headers / "Python.h").exists():
        advice = "Triton needs it. Install Python's headers: python3-dev on Debian and Ubuntu."
        return Finding("Compiler", f"{compiler}, but there is no Python.h", advice, is_fatal=True)
    command = [compiler, "-E", "-I", str(headers), "-o", os.devnull, "-x", "c", "-"]
    if subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True).returncode:
        advice = "Triton needs the C library's headers too: build-essential on Debian and Ubuntu."
        return Finding("Compiler", f"{compiler} fails on Python.h", advice, is_fatal=True)
    return Finding("Compiler", compiler)
