"""However a server fails, its status is not 0 and its last line says why."""

import os
import signal
import socket
import subprocess
import sys

import pytest
import torch

from benchmarks.harness.endpoint import EndpointError
from benchmarks.harness.server import ROOT, launch, vllm_command
from tests.support.serving import serving
from tests.support.tiny_models import tiny_model

slow = pytest.mark.slow
REASON = "The test refuses. Do something else."
WORKER = "tests.support.refusing_worker.RefusingWorker"
HAS_GPU = torch.cuda.is_available()
ONE = ["--max-model-len", "64", "--worker-cls", WORKER, *(["--strata-gpus", "0:4GiB"] if HAS_GPU else [])]
TWO = [*ONE[:4], "--strata-split", "2", *(["--strata-gpus", "0:4GiB,0:4GiB"] if HAS_GPU else [])]


def ending_of(server, status=1):
    assert server.process.wait(300) == status
    log = server.log.read_text()
    return log.splitlines()[-1], "Traceback" in log


def failed_start(folder, flags, status=1, **env):
    command = vllm_command(tiny_model("qwen3moe").quantized, "--strata-state-dir", str(folder), *flags)
    with launch(command, log=folder / "log", env=env) as server:
        return ending_of(server, status)


@pytest.fixture(autouse=True)
def workers_can_import_tests(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)


@pytest.mark.parametrize(
    ("flags", "place", "method"),
    [
        pytest.param(ONE, "load", "fork", id="forked engine"),
        pytest.param(ONE, "sizing", "spawn", id="spawned engine", marks=slow),
        pytest.param(TWO, "load", "fork", id="loading stage", marks=slow),
        pytest.param(TWO, "sizing", "fork", id="loaded stage", marks=slow),
    ],
)
def test_a_refused_start_ends_with_the_reason(tmp_path, flags, place, method):
    ending = failed_start(tmp_path, flags, FAILS_IN=place, VLLM_WORKER_MULTIPROC_METHOD=method)
    assert ending == (f"Strata cannot start: {REASON}", False)


@slow
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--max-num-seqs", "8", "--max-num-batched-tokens", "4"], "max_num_batched_tokens (4)"),
        (["--chat-template", "absent.jinja"], "absent.jinja"),
        (["--ssl-keyfile", "absent.pem"], "--ssl-keyfile absent.pem is missing"),
        (["--config=absent.yaml"], "absent.yaml cannot be read"),
        (["--kv-cache-memory-bytes", "100k", "--max-model-len", "1024"], "cache blocks. Lower --max-model-len"),
    ],
)
def test_vllms_own_refusals_end_the_same_way(tmp_path, flags, words):
    line, has_traceback = failed_start(tmp_path, flags)
    assert line.startswith("Strata cannot start: ") and words in line and not has_traceback


@slow
def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        command = vllm_command("model.gguf", "--host", "127.0.0.1", "--port", str(port))
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    assert result.returncode == 1
    assert result.stdout.splitlines()[-1].startswith(f"Strata cannot start: Port {port} of 127.0.0.1 cannot be used")


@slow
@pytest.mark.parametrize(("how", "has_traceback"), [("bug", True), ("killed", False)])
def test_only_a_bug_keeps_its_traceback(tmp_path, how, has_traceback):
    ending = failed_start(tmp_path, ONE, FAILS_IN=f"load:{how}")
    assert "look in dmesg" in ending[0] and ending[1] == has_traceback


@slow
@pytest.mark.parametrize(
    ("flags", "fault", "reason"),
    [(ONE, "step", REASON), (TWO, "step", REASON), (ONE, "step:killed", "RAM runs out.")],
    ids=["engine", "stage", "killed"],
)
def test_a_running_server_that_dies_says_why(tmp_path, flags, fault, reason):
    with serving(tiny_model("qwen3moe").quantized, tmp_path, *flags, env={"FAILS_IN": fault}) as (server, endpoint):
        with pytest.raises(EndpointError):
            endpoint.complete([1, 2, 3], 1)
        line, has_traceback = ending_of(server)

    assert line.startswith("Strata has stopped: ") and line.endswith(reason)
    assert not has_traceback or "killed" in fault


@slow
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_server_that_is_told_to_stop_exits_with_0(tmp_path, send):
    with serving(tiny_model("qwen3moe").quantized, tmp_path, *ONE, env={"FAILS_IN": ""}) as (server, _):
        send(server.process.pid, signal.SIGTERM)
        assert server.process.wait(60) == 0


@slow
def test_a_start_that_is_told_to_stop_says_so(tmp_path):
    ending = failed_start(tmp_path, ONE, status=0, FAILS_IN="load:stopped")
    assert ending == ("Strata cannot start: It was told to stop.", False)


OFFLINE = f"""
import sys
from vllm import LLM
from strata_vllm.errors import StrataError

if __name__ == "__main__":
    try:
        LLM(sys.argv[1], additional_config={{"strata": {{"state_dir": sys.argv[2]}}}}, worker_cls="{WORKER}")
    except StrataError as error:
        print("CAUGHT", error)
"""


@slow
def test_an_offline_engines_refusal_is_a_strata_error(tmp_path, monkeypatch):
    monkeypatch.setenv("FAILS_IN", "load")
    (tmp_path / "offline.py").write_text(OFFLINE)

    command = [sys.executable, tmp_path / "offline.py", tiny_model("qwen3moe").quantized, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)

    assert f"CAUGHT {REASON}" in result.stdout
    assert "Traceback" not in result.stdout + result.stderr
