"""`vllm serve` on users' cards, with stand-ins for NVML, the driver and RAM. No kernel runs."""

import json
import re
import subprocess
import sys
from contextlib import ExitStack

import pytest

from benchmarks.harness.server import ROOT, vllm_command
from tests.support.nodes import free_port
from tests.support.stand_in_machine import WORKER, run_on, stand_in_environment, start_on
from tests.support.tiny_classes import write_quantized_tiny
from tests.support.tiny_models import tiny_model

TESTED = {"attention": "TRITON_ATTN", "delta_net": "triton", "compiled": []}
IN_PIECES, UNCUT = {"pieces": [8, 64], "most_in_a_graph": 64}, {"pieces": [], "most_in_a_graph": 16}

OFFLINE = f"""
import os, sys
from vllm import LLM

if __name__ == "__main__":
    for card, dtype in (("1", "auto"), ("0", "no-such-type"), ("0", "auto")):
        try:
            settings = {{"strata": {{"gpus": card, "state_dir": sys.argv[2]}}}}
            LLM(sys.argv[1], dtype=dtype, additional_config=settings, worker_cls="{WORKER}")
        except (RuntimeError, ValueError):  # the worker ends once it has reported
            print("SEES", os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("CUDA_DEVICE_ORDER"), flush=True)
"""


@pytest.fixture(scope="module")
def flash_next(tmp_path_factory):
    path = tmp_path_factory.mktemp("pack") / "sparse.gguf"
    flags = "--pack", "iq3_s", "--header-only", "--vocab", "4096", "--layers", "4"
    subprocess.run([sys.executable, "-m", "benchmarks.pack.make", path, *flags], cwd=ROOT, check=True)
    return path


def test_an_rtx_50_behind_a_pascal_card_gets_bfloat16_and_the_tested_back_ends(flash_next, tmp_path):
    forked = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}  # the engine then has all that the server has cached
    start = start_on("61:8,120:16", flash_next, tmp_path, "--strata-gpus", "1", "--kv-cache-dtype", "fp8", env=forked)

    graphs = {"pieces": [8, 64, 256], "most_in_a_graph": 256}  # four layers leave the room for it
    assert start.choices == {"capability": 120, "dtype": "torch.bfloat16", **TESTED, **graphs}
    assert not start.has_started_cuda


@pytest.mark.slow
def test_with_short_ram_the_longer_graphs_memory_goes_to_experts(flash_next, tmp_path):
    choices = start_on("120:16", flash_next, tmp_path, env={"STAND_IN_RAM_GIB": "9"}).choices

    assert choices.items() >= IN_PIECES.items()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cards", "architecture", "flags", "capability", "dtype"),
    [
        ("75:11", "qwen35moe", (), 75, "torch.float16"),
        ("75:11,86:12", "qwen35moe", ("--strata-gpus", "1"), 86, "torch.bfloat16"),
        ("89:24", "qwen3moe", ("--kv-cache-dtype", "fp8"), 89, "torch.bfloat16"),
    ],
)
def test_other_cards_get_the_tested_back_ends(cards, architecture, flags, capability, dtype, tmp_path):
    start = start_on(cards, tiny_model(architecture).folder, tmp_path, *flags)

    graphs = UNCUT if architecture == "qwen3moe" else IN_PIECES
    assert start.choices == {"capability": capability, "dtype": dtype, **TESTED, **graphs}
    assert not start.has_started_cuda


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cards", "name", "attention"),
    [
        ("86:12", "DeepseekV3ForCausalLM", ["FLASH_ATTN", "TRITON_MLA"]),
        ("120:16", "Glm4MoeLiteForCausalLM", ["STRATA", "TRITON_MLA"]),
        ("120:16", "Gemma4ForConditionalGeneration", ["TRITON_ATTN"]),
        ("89:24", "Qwen3NextForCausalLM", ["GDN_ATTN", "TRITON_ATTN"]),
        ("75:11", "GraniteMoeHybridForCausalLM", ["MAMBA2_ATTN", "TRITON_ATTN"]),
        ("86:12", "OlmoeForCausalLM", ["TRITON_ATTN"]),
    ],
)
def test_a_class_is_built_for_a_gaming_card_with_nothing_that_needs_nvcc(cards, name, attention, tmp_path):
    write_quantized_tiny(name, tmp_path, "block-fp8")

    start = start_on(cards, tmp_path / "quantized", tmp_path, worker="tests.support.building_worker.BuildingWorker")

    assert start.choices == {"attention": attention, "compiled": []}


@pytest.mark.slow
def test_the_users_own_back_ends_stand(flash_next, tmp_path):
    flags = "--attention-backend", "FLASH_ATTN", "--gdn-prefill-backend", "flashinfer"
    choices = start_on("120:16", flash_next, tmp_path, *flags).choices

    assert (choices["attention"], choices["delta_net"]) == ("FLASH_ATTN", "flashinfer")
    assert "flashinfer" in choices["compiled"]


@pytest.mark.slow
def test_an_old_driver_and_a_missing_compiler_are_named_before_the_hub_is_asked(tmp_path):
    env = {"STAND_IN_CUDA": "12080", "CC": "no-such-compiler", "HF_HUB_OFFLINE": "1"}
    start = start_on("86:12", "owner/model:Q4_K_M", tmp_path, env=env)

    assert start.status == 1 and "Traceback" not in start.log and not start.has_started_cuda
    assert re.search(r"cannot start: Driver: 570\.86.* driver 580 or newer.* Compiler: .*Install gcc", start.log)


@pytest.mark.slow
def test_a_program_keeps_its_own_cards_and_can_start_on_each_in_turn(tmp_path):
    (tmp_path / "offline.py").write_text(OFFLINE)
    command = [sys.executable, tmp_path / "offline.py", tiny_model("qwen35moe").folder, tmp_path / "state"]

    log = run_on("86:12,120:16", tmp_path, command, env={"CUDA_VISIBLE_DEVICES": "0,1"}).log

    assert re.findall(r'"capability": (\d+)', log) == ["120", "86"], log[-6000:]
    assert re.findall(r"SEES (.*)", log) == ["0,1 None"] * 3


def reports_of_two(folder, cards, *commands):
    """Each command is a server's flags."""
    environment, servers = stand_in_environment(cards, folder) | {"REPORTS": str(folder)}, []
    flags = ["--port", "0", "--strata-state-dir", str(folder / "state"), "--master-port", str(free_port())]
    flags += ["--worker-cls", "tests.support.reporting_worker.MeetingWorker"]
    with ExitStack() as stack:
        for own in commands:
            command = vllm_command(tiny_model("qwen35moe").folder, *flags, *own.split())
            servers.append(stack.enter_context(subprocess.Popen(command, env=environment)))
            stack.callback(servers[-1].kill)
        assert [server.wait(600) for server in servers] == [1] * len(servers)
    return [json.loads((folder / f"{index}.json").read_text()) for index in (0, 1)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "commands",
    [
        ["--data-parallel-size 2"],
        ["--nnodes 2 --strata-gpus 0", "--nnodes 2 --strata-gpus 1 --node-rank 1 --headless"],
    ],
    ids=["replicas", "nodes"],
)
def test_each_replica_or_node_gets_its_own_card_and_all_the_oldest_ones_dtype(commands, tmp_path):
    first, second = reports_of_two(tmp_path, "75:11,120:16", *commands)

    shared = {"dtype": "torch.float16", "device": 0, **TESTED}
    assert first.items() >= {"capability": 75, "card": 0, "visible": "0", **shared}.items()
    assert second.items() >= {"capability": 120, "card": 1, "visible": "1", **shared}.items()
    assert first["pieces"] == second["pieces"] == [8, 64]
