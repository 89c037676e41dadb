"""Probes the machine from a process of its own. Timing a link starts CUDA, which the API server must never do."""

import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from strata_placement.errors import PlanError
from strata_placement.rig import Rig
from strata_placement.rig_file import parse_rig
from strata_vllm.device.cards import Card
from strata_vllm.errors import StrataError

PATIENCE_SECONDS = 60


def probe_rig_apart(cards: Iterable[Card], disk_folder: Path) -> Rig:
    """Cards other than these are left untouched."""
    command = [sys.executable, "-m", "strata_vllm.cli", "rig", "--disk", str(disk_folder)]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ",".join(dict.fromkeys(card.uuid for card in cards))}
    try:
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
        if done.returncode == 0:
            return parse_rig(done.stdout)
        cause = (done.stderr.strip().splitlines() or [f"it ended with status {done.returncode}."])[-1]
    except subprocess.TimeoutExpired:
        cause = f"it took over {PATIENCE_SECONDS} s."
    except PlanError as error:
        cause = str(error)
    raise StrataError(
        f"The machine could not be measured for a plan: {cause.removeprefix('strata rig: ')} "
        "A server on one card, named with --strata-gpus, needs no plan."
    )
