"""The CPU, the RAM, and the folders for state and for compiled kernels."""

import os
import shutil
import tempfile
from pathlib import Path

import psutil

from strata_kernels.quants import ggml
from strata_placement.sizes import GIB, MIB, format_size
from strata_vllm.device import machine
from strata_vllm.launch.checks.finding import Finding

LITTLE_RAM = 32 * GIB  # Flash-Next's smallest quant has about this much in experts
LITTLE_DISK = GIB
LEAST_FOR_STATE, LEAST_FOR_KERNELS = 32 * MIB, 256 * MIB
_OTHER_FOLDER = "name another folder with --strata-state-dir"


def check_cpu(has_gpu: bool) -> Finding:
    fact = f"{machine.allowed_threads()} threads may be used"
    if ggml.has_avx2():
        return Finding("CPU", f"{fact}, with AVX2")
    advice = "To compute experts on it, build ggml here and name its libggml-cpu.so with --strata-libggml."
    return Finding("CPU", f"{fact}, with no AVX2", advice, is_fatal=not has_gpu)


def check_ram() -> Finding:
    available, total, spare = machine.available_ram(), psutil.virtual_memory().total, machine.spare_ram()
    fact = f"{format_size(available)} of {format_size(total)} is available"
    more = "Close other programs, or raise the limit of the container or of WSL2."
    if spare <= 0:
        return Finding("RAM", f"{fact}, which leaves none for experts", more, is_fatal=True)
    advice = f"Experts beyond that are read from disk, so keep a larger model on an SSD. {more}"
    return Finding("RAM", f"{fact}, and experts may take {format_size(spare)}", advice * (spare < LITTLE_RAM))


def check_kernel_folder() -> Finding:
    from triton import knobs

    return _check_room("Kernels", Path(knobs.cache.dir), LEAST_FOR_KERNELS, "name another folder in TRITON_CACHE_DIR")


def check_state_folder(folder: Path) -> Finding:
    room = _check_room("State", folder, LEAST_FOR_STATE, _OTHER_FOLDER)
    if room.is_fatal:
        return room
    advice = [room.advice] if room.advice else []
    if machine.is_in_ram([_nearest(folder)]):
        advice.append(f"It is in RAM, so a reboot empties it. To keep profiles and plans, {_OTHER_FOLDER}.")
    if damaged := list(folder.glob("*/*.damaged")):
        advice.append(f"Damaged files were set aside, such as {damaged[0]}. Delete them; if more come, check the disk.")
    return Finding("State", room.fact, " ".join(advice))


def _check_room(topic: str, folder: Path, least: int, other_folder: str) -> Finding:
    """Only a first start must write there. A later one may find all that it needs."""
    nearest, is_new = _nearest(folder), not any(folder.glob("*"))
    try:
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(bytes(4096))
    except OSError as error:
        fact = f"{folder} cannot be written to: {error.strerror}"
        return Finding(topic, fact, f"Mend {nearest}, or {other_folder}.", is_fatal=is_new)
    free = shutil.disk_usage(nearest).free
    advice = f"Make room, or {other_folder}." * (free < max(least, LITTLE_DISK))
    return Finding(topic, f"{folder} has {format_size(free)} free", advice, is_fatal=is_new and free < least)


def _nearest(folder: Path) -> Path:
    """A check makes no folders."""
    return next(path for path in (folder, *folder.parents) if os.path.lexists(path))
