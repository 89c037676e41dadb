"""The lane's thread polls memory that Python owns."""

import subprocess
import sys

EXITING = """
import atexit, pathlib

def count_threads():
    print([path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")].count("strata-mailbox\\n"))

atexit.register(count_threads)  # the last to run, before Python frees what is left

import torch
from strata_vllm.experts.lanes.host import HostLane
from strata_vllm.experts.store import ExpertStore
from strata_vllm.device.host_memory import HostMemory
from tests.support.experts import random_layer

host = HostMemory(None)
lane = HostLane(ExpertStore([random_layer(host, 4)], host), None, host, torch.bfloat16, 4, 2)
lane.wake()
count_threads()
"""


def test_the_thread_ends_before_an_exiting_process_frees_its_memory():
    ended = subprocess.run([sys.executable, "-c", EXITING], capture_output=True, text=True, check=False)

    assert (ended.returncode, ended.stdout.split()[-2:]) == (0, ["1", "0"]), ended.stderr
