"""The real `vllm serve` on a machine whose NVML, CUDA driver and RAM are stand-ins, up to a card's first use."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness.server import importing_checkout

MARK, WORKER = "CHOICES ", "tests.support.reporting_worker.ReportingWorker"


@dataclass(frozen=True)
class Start:
    log: str
    status: int
    has_started_cuda: bool  # in any of its processes but the probe, which exists to do that

    @property
    def choices(self):
        assert MARK in self.log, self.log[-6000:]
        return json.loads(self.log.split(MARK)[1].splitlines()[0])


def start_on(cards, model, folder, *flags, env=None, worker=WORKER):
    command = [Path(sys.executable).with_name("vllm"), "serve", model, "--plugin", "strata", *flags]
    command += ["--host", "127.0.0.1", "--port", "0", "--strata-state-dir", folder / "state", "--worker-cls", worker]
    return run_on(cards, folder, command, env)


def stand_in_environment(cards, folder):
    """`cards` is as for stand_in_nvidia.c."""
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        source = Path(__file__).with_name("stand_in_nvidia.c")
        subprocess.run(["gcc", "-shared", "-fPIC", source, f"-Wl,-soname,{name}", "-o", folder / name], check=True)
    ours = ("TRITON_INTERPRET", "CUDA_VISIBLE_DEVICES", "VLLM_USE_", "STRATA_")
    python_path = [str(Path(__file__).with_name("stand_in_ram")), importing_checkout()["PYTHONPATH"]]
    return {name: value for name, value in os.environ.items() if not name.startswith(ours)} | {
        "STAND_IN_CARDS": cards,
        "STAND_IN_CUDA_LOG": str(folder / "cuda.log"),
        "LD_LIBRARY_PATH": str(folder),
        "STAND_IN_RAM_GIB": "60",
        "PYTHONPATH": os.pathsep.join(python_path),
    }


def run_on(cards, folder, command, env=None):
    environment = stand_in_environment(cards, folder) | (env or {})
    done = subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=900
    )
    starters = (folder / "cuda.log").read_text().splitlines() if (folder / "cuda.log").exists() else []
    return Start(done.stdout, done.returncode, any("strata_vllm.cli" not in command for command in starters))
