"""What the desktop profile adds to a server's command, and the process that runs beside it."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

NUM_CORES = 6
FLAGS = ("--worker-cls", "benchmarks.desktop.worker.DesktopWorker")


def command_prefix() -> list[str]:
    """One thread of each of six cores, and no AVX-512 or AMX in torch. The worker sees to the CPU lane's."""
    cores = {_core_of(cpu): cpu for cpu in sorted(os.sched_getaffinity(0))}
    cpus = ",".join(map(str, list(cores.values())[-NUM_CORES:]))
    return ["env", "ATEN_CPU_CAPABILITY=avx2", "ONEDNN_MAX_CPU_ISA=AVX2", "taskset", "--cpu-list", cpus]


@contextmanager
def busy_link() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-m", "benchmarks.desktop.busy_link"], stdout=subprocess.PIPE) as process:
        try:
            if not (process.stdout and process.stdout.readline()):
                raise OSError("the process that keeps the link busy did not start")
            yield
        finally:
            process.kill()


def _core_of(cpu: int) -> str:
    return Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
