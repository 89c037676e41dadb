import os
import subprocess
import sys

import psutil
import pytest

from benchmarks.harness.metrics import wait_until
from benchmarks.harness.server import importing_checkout

SERVER = """
import multiprocessing, pathlib, sys, time
from strata_vllm.system import lifeline

def engine():
    lifeline.end_with_server()
    print("ready", flush=True)
    time.sleep(120)

if __name__ == "__main__":
    lifeline.hold(pathlib.Path(sys.argv[1]))
    multiprocessing.get_context(sys.argv[2]).Process(target=engine).start()
"""


@pytest.fixture
def start(tmp_path):
    (tmp_path / "server.py").write_text(SERVER)
    started = []

    def run(name, method="fork"):
        (folder := tmp_path / f"strata-{name}").mkdir()
        command = [sys.executable, tmp_path / "server.py", folder, method]
        server = psutil.Popen(command, stdout=subprocess.PIPE, env=os.environ | importing_checkout())
        assert server.stdout.readline() == b"ready\n"
        started.extend(processes := [server, *server.children()])
        return folder, processes

    yield run
    for process in filter(is_alive, started):
        process.kill()


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_killed_server_leaves_no_process_and_no_folder(start, method):
    folder, (server, *children) = start("killed", method)
    assert children and all(map(is_alive, children))

    server.kill()

    wait_until(lambda: not any(map(is_alive, children)))
    assert not folder.exists()


def test_a_start_clears_up_after_dead_servers_only(start):
    living, _ = start("living")
    dead, processes = start("dead")
    for process in reversed(processes):
        process.suspend()
    for process in reversed(processes):
        process.kill()
    wait_until(lambda: not any(map(is_alive, processes)))
    assert dead.exists()

    start("next")

    assert living.exists() and not dead.exists()
