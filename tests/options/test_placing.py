"""What the server makes of several cards, which are pretended, as is their measurement."""

import os
from argparse import Namespace
from dataclasses import fields, replace

import pytest
from vllm.engine.arg_utils import EngineArgs

from benchmarks.pack.spec import PackSpec
from benchmarks.pack.writer import write_pack
from strata_placement.rig import Gpu, Host, Rig
from strata_placement.sizes import GIB, MIB
from strata_vllm.device import cards, machine
from strata_vllm.engine.executor import StageExecutor
from strata_vllm.errors import StrataError
from strata_vllm.launch import engine_config, hooks, planning
from strata_vllm.launch.probing.apart import probe_rig_apart
from strata_vllm.spec.launch import read_assignments

GPUS = (
    Gpu("RTX 4090", 24564, (8, 9), 128, 2.52, 1008, 25, uuid="GPU-aa"),
    Gpu("RTX 3090", 24576, (8, 6), 82, 1.7, 936, 25, uuid="GPU-bb"),
)
CARDS = [cards.Card(index, gpu.uuid, gpu.name, gpu.capability, gpu.vram_mib * MIB) for index, gpu in enumerate(GPUS)]


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    path = tmp_path_factory.mktemp("pack") / "sparse.gguf"
    write_pack(path, PackSpec("iq3_s", vocab=4096), header_only=True)
    return str(path)


@pytest.fixture
def start(monkeypatch, tmp_path, pack):
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if "CUDA" not in name})
    monkeypatch.setattr(cards, "list_cards", lambda: CARDS)
    monkeypatch.setattr(cards.Card, "free_bytes", lambda card: card.total_bytes)
    monkeypatch.setattr(machine, "available_ram", lambda: 96 * GIB)
    monkeypatch.setattr(planning, "probe_rig_apart", lambda *_: Rig(Host(96, 16, 60, 3), GPUS))
    monkeypatch.setattr(hooks, "register_loading_if_inherited", lambda: None)
    stock = EngineArgs()
    defaults = {field.name: getattr(stock, field.name) for field in fields(stock)}
    defaults |= {"model": pack, "plugin": "strata", "strata_state_dir": str(tmp_path), "strata_helpers": "none"}

    def start(**given):
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        args = hooks.from_command_line(Namespace(**defaults | given))
        return args, read_assignments(args.additional_config)

    return start


@pytest.mark.parametrize(("gpus", "devices", "label"), [("0,1", "0,1", "1"), ("0:12GiB,0:10GiB", "0", "0/1")])
def test_a_helper_joins_its_stages_worker(start, gpus, devices, label):
    args, (stage,) = start(strata_gpus=gpus, strata_helpers="1")

    assert (args.pipeline_parallel_size, os.environ["CUDA_VISIBLE_DEVICES"]) == (1, devices)
    assert [(helper.label, helper.device_index) for helper in stage.helpers] == [(label, devices.count(","))]


def test_two_cards_are_planned_for_and_the_plan_is_kept(start, tmp_path, monkeypatch):
    args, (first, last) = start()

    assert (args.pipeline_parallel_size, args.distributed_executor_backend) == (2, StageExecutor)
    assert [*first.layers, *last.layers] == list(range(48))
    assert {first.visible_devices, last.visible_devices} == {"0", "1"}
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "1"  # the older
    assert first.shared_cpu_threads + last.shared_cpu_threads == first.cpu_threads == 16 - 3

    saved = next(tmp_path.glob("plans/*.json")).read_text()
    noisy = Rig(Host(96, 16, 55, 3), tuple(replace(gpu, link_gbps=23, used_mib=200) for gpu in GPUS))
    monkeypatch.setattr(planning, "probe_rig_apart", lambda *_: noisy)
    assert [each.layers for each in start()[1]] == [first.layers, last.layers]
    assert next(tmp_path.glob("plans/*.json")).read_text() == saved


def test_each_part_of_one_gpu_gets_its_own_cap_reserve_label_and_ram(start):
    flags = {"gpus": "0:10GiB,0:13GiB", "reserve": "300MiB,1GiB", "split": 12, "gpu_order": "as-given", "ram": "20GiB"}
    args, stages = start(**{f"strata_{name}": value for name, value in flags.items()}, strata_draft_tokens=2)

    assert [(each.card.label, each.card.cap, each.card.reserve, each.layers) for each in stages] == [
        ("0/0", 10 * GIB, 300 * MIB, range(12)),
        ("0/1", 13 * GIB, GIB, range(12, 48)),
    ]
    assert str(stages[1].card.card) == "GPU 0 entry 1 (RTX 4090)"
    assert 20 * GIB - MIB < sum(each.ram_budget for each in stages) <= 20 * GIB
    assert 2.5 < stages[1].ram_budget / stages[0].ram_budget < 3.5
    assert args.speculative_config["num_speculative_tokens"] == 2


def test_one_card_is_not_measured_or_planned_for(start, monkeypatch, tmp_path):
    monkeypatch.delattr(planning, "probe_rig_apart")
    args, (only,) = start(strata_gpus="1:20GiB", strata_workload="agent")
    assert (args.pipeline_parallel_size, args.distributed_executor_backend) == (1, None)
    assert (only.card.label, only.card.cap, only.layers) == ("1", 20 * GIB, range(48))
    assert not (tmp_path / "plans").exists()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"strata_gpus": "0", "strata_split": "20"}, r"makes 2 stages, but GPU 0 \(RTX 4090\) is the only card"),
        ({"strata_gpus": "0", "strata_helpers": "1"}, "--strata-helpers needs a card beside the stage's"),
        ({"strata_gpus": "0", "strata_reserve": "1G,2G"}, "--strata-reserve gives 2 sizes, but GPU 0"),
        ({"strata_gpus": "0,5"}, "'5' matches 0 cards"),
        ({"strata_gpus": "0,0"}, "more than once"),
        ({"strata_split": "10,20"}, "makes 3 stages, but only 2 of the cards"),
        ({"strata_split": "20", "strata_ram": "1500MiB"}, "each stage needs room for a layer"),
        ({"strata_split": "20", "strata_trace": "new.trace"}, "--strata-trace does not work with several stages"),
        ({"strata_split": "20", "async_scheduling": False}, "--no-async-scheduling does not work"),
        ({"enable_chunked_prefill": False}, "On a GPU, --no-enable-chunked-prefill does not work"),
        ({"strata_gpus": "0", "max_num_scheduled_tokens": 64}, "On a GPU, --max-num-scheduled-tokens does not work"),
        ({"pipeline_parallel_size": 2}, "--pipeline-parallel-size does not work.*--strata-split"),
    ],
)
def test_flags_that_cannot_be_followed_are_refused(start, given, message):
    with pytest.raises(SystemExit, match=message):
        start(**given)


def test_with_no_gpu_a_split_is_checked_too(start, monkeypatch):
    monkeypatch.setattr(cards, "list_cards", list)
    monkeypatch.setattr(engine_config, "use_cpu", lambda: None)
    assert [each.layers for each in start(strata_split="5,6")[1]] == [range(5), range(5, 6), range(6, 48)]
    with pytest.raises(SystemExit, match="there is no layer 48"):
        start(strata_split="48")
    os.environ["VLLM_PP_LAYER_PARTITION"] = "24,24"
    with pytest.raises(SystemExit, match="VLLM_PP_LAYER_PARTITION does not work"):
        start(strata_split="5")


def test_a_probe_that_fails_says_why(tmp_path):
    with pytest.raises(StrataError, match="could not be measured for a plan: No NVIDIA GPU is visible"):
        probe_rig_apart([replace(CARDS[0], uuid="GPU-none")], tmp_path)
