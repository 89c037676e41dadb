"""What the server makes of several cards, which are pretended, as is their measurement."""

import json
import os
from argparse import Namespace
from dataclasses import fields, replace
from types import SimpleNamespace

import pydantic
import pytest
from vllm.engine.arg_utils import EngineArgs

from benchmarks.pack import writer
from benchmarks.pack.spec import PackSpec
from benchmarks.pack.writer import write_pack
from strata_patches import headless_exit, independent_replicas, multi_node, replica_choice
from strata_placement.options import PlanOptions
from strata_placement.paging import KvPaging
from strata_placement.planner import make_cluster_plan
from strata_placement.rig import Cluster, Gpu, Host, Network, Rig
from strata_placement.sizes import GIB, MIB
from strata_vllm.cli.main import main
from strata_vllm.device import cards, machine
from strata_vllm.engine.executor import StageExecutor
from strata_vllm.errors import StrataError
from strata_vllm.launch import deciding, engine_config, hooks, planning
from strata_vllm.launch.probing.apart import RigProbe
from strata_vllm.spec.launch import Launch
from tests.support.planning import pack_path, pretend_rig
from tests.support.tiny_models import tiny_model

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
    monkeypatch.setattr(deciding, "check_needs", lambda settings: None)
    pretend_rig(monkeypatch, Rig(Host(96, 16, 60, 3), GPUS))
    monkeypatch.setattr(hooks, "register_loading_if_inherited", lambda: None)
    stock = EngineArgs()
    defaults = {field.name: getattr(stock, field.name) for field in fields(stock)}
    defaults |= {"model": pack, "plugin": "strata", "strata_state_dir": str(tmp_path), "strata_helpers": "none"}

    def start(**given):
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        args = hooks.from_command_line(Namespace(**defaults | given))
        return args, Launch.of(args).stages

    return start


@pytest.mark.parametrize(
    ("gpus", "devices", "place"), [("0,1", "0,1", (1, None, 1)), ("0:12GiB,0:10GiB", "0", (0, 1, 0))]
)
def test_a_helper_joins_its_stages_worker(start, gpus, devices, place):
    args, (stage,) = start(strata_gpus=gpus, strata_helpers="1")

    assert (args.pipeline_parallel_size, os.environ["CUDA_VISIBLE_DEVICES"]) == (1, devices)
    assert [(helper.index, helper.entry, helper.device_index) for helper in stage.helpers] == [place]


def test_two_cards_are_planned_for_and_the_plan_is_kept(start, tmp_path, monkeypatch):
    args, (first, last) = start()

    assert (args.pipeline_parallel_size, args.distributed_executor_backend) == (2, StageExecutor)
    assert [*first.layers, *last.layers] == list(range(48))
    assert {first.visible_devices, last.visible_devices} == {"0", "1"}
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "1"  # the older
    assert first.shared_cpu_threads + last.shared_cpu_threads == Launch.of(args).cpu_threads == 16 - 3

    saved = next(tmp_path.glob("plans/*.json")).read_text()
    noisy = Rig(Host(96, 16, 55, 3), tuple(replace(gpu, link_gbps=23, used_mib=200) for gpu in GPUS))
    pretend_rig(monkeypatch, noisy)
    assert [each.layers for each in start()[1]] == [first.layers, last.layers]
    assert next(tmp_path.glob("plans/*.json")).read_text() == saved


def test_each_part_of_one_gpu_gets_its_own_cap_reserve_label_and_ram(start):
    flags = {"gpus": "0:10GiB,0:13GiB", "reserve": "300MiB,1GiB", "split": 12, "gpu_order": "as-given", "ram": "20GiB"}
    args, stages = start(**{f"strata_{name}": value for name, value in flags.items()}, strata_draft_tokens=2)

    assert [(each.card.entry, each.card.cap, each.card.reserve, each.layers) for each in stages] == [
        (0, 10 * GIB, 300 * MIB, range(12)),
        (1, 13 * GIB, GIB, range(12, 48)),
    ]
    assert stages[1].card.name == "GPU 0 entry 1 (RTX 4090)"
    assert 20 * GIB - MIB < sum(each.ram_budget for each in stages) <= 20 * GIB
    assert stages[0].disk_share < stages[1].disk_share  # its card holds more of its experts, so it needs less RAM
    assert stages[1].ram_budget / stages[0].ram_budget > 36 / 12
    assert args.speculative_config["num_speculative_tokens"] == 2


@pytest.mark.parametrize("gpus", [None, "1", "1:12GiB", "0,1"])
@pytest.mark.parametrize("kind", ["iq3_s", "q4_k_xl"])
def test_the_server_does_what_strata_plan_prints(start, gpus, kind, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(engine_config, "use_cpu", lambda: None)
    monkeypatch.setitem(os.environ, "XDG_STATE_HOME", str(tmp_path / "none"))
    pretend_rig(monkeypatch, Rig(Host(64, 16, 60, 3), GPUS if gpus else ()))
    path = str(pack_path(kind))
    main(["plan", path, "--json", *["--strata-gpus", gpus] * bool(gpus)])
    plan = json.loads(capsys.readouterr().out)
    args, stages = start(model=path, strata_gpus=gpus, strata_helpers=None)
    assert [(each["gpu"], each["layers"], each["ledger_mib"]["dense"]) for each in plan["stages"]] == [
        (each.card and each.card.index, [each.layers[0], each.layers[-1]], each.dense_bytes >> 20) for each in stages
    ]
    assert (args.speculative_config or {}).get("num_speculative_tokens", 0) == plan["draft_tokens"]
    assert (args.max_num_batched_tokens, Launch.of(args).cpu_threads) == (plan["largest_chunk"], plan["cpu_threads"])
    not_in_ram = plan["experts"]["disk_gib"] + plan["experts"]["vram_only_gib"]
    assert any(each.ram_budget for each in stages) == (not_in_ram > 0) == (kind == "q4_k_xl")


@pytest.mark.parametrize(("ram", "has_pieces"), [("44GiB", True), ("16GiB", False)])
def test_prompts_that_would_wait_long_for_the_disk_get_no_graphs(start, ram, has_pieces):
    args, _ = start(strata_gpus="0", strata_ram=ram)
    assert args.compilation_config.cudagraph_mode.has_piecewise_cudagraphs() == has_pieces


def test_q4_on_12_gib_gets_the_chunk_that_it_would_have_with_mtp_off(start):
    flags = {"model": str(pack_path("q4_k_xl")), "strata_gpus": "0:12GiB"}
    (default, _), (off, _) = start(**flags), start(**flags, strata_mtp="off")
    assert default.max_num_batched_tokens == off.max_num_batched_tokens
    assert default.speculative_config["num_speculative_tokens"] == 3


@pytest.mark.parametrize("gpus", ["0:12GiB", "0"])
def test_iq3_keeps_three_drafts_to_choose_from_and_a_whole_chunk(start, gpus):
    args, _ = start(strata_gpus=gpus)
    assert args.speculative_config["num_speculative_tokens"] == 3 and args.max_num_batched_tokens >= 8192


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        ({"strata_gpus": "0"}, [8, 64, 256]),
        ({"strata_gpus": "0", "max_num_batched_tokens": 100}, [8, 64, 100]),
        ({"strata_gpus": "0,1:12GiB", "strata_split": "30"}, [8, 64]),
        ({"strata_gpus": "0,1:8GiB", "strata_helpers": "1"}, [8, 64]),
    ],
)
def test_prompts_have_the_graphs_that_every_stage_can_keep(start, flags, sizes):
    assert start(**flags)[0].compilation_config.prefill_cudagraph_capture_token_sizes == sizes


def test_files_in_ram_count_as_the_models_only_while_no_budget_would_copy_them(start, monkeypatch):
    pretend_rig(monkeypatch, Rig(Host(5, 16, 60, 3), GPUS))
    monkeypatch.setattr(machine, "is_in_ram", lambda files: True)
    assert start(strata_gpus="0")[1][0].ram_budget is None
    with pytest.raises(SystemExit, match=r"Experts need 30\.0 GiB of RAM"):
        start(strata_gpus="0", strata_ram="30GiB")


def test_weights_in_ram_are_not_copied_for_a_table_that_is_on_disk(start, monkeypatch, tmp_path):
    monkeypatch.setattr(writer, "write", lambda *args, header_only, write=writer.write: write(*args, header_only=True))
    writer.write_split_pack(tmp_path / "pack", PackSpec("iq3_s"), tmp_path)
    weights, _ = writer.shard_paths(tmp_path / "pack", tmp_path)
    pretend_rig(monkeypatch, Rig(Host(30, 16, 60, 3), GPUS))
    monkeypatch.setattr(machine, "is_in_ram", lambda files: {file.name for file in files} == {weights.name})

    assert start(model=str(weights), strata_gpus="0")[1][0].ram_budget is None


def test_a_chunk_that_another_program_cuts_at_the_start_may_grow_back(start, monkeypatch):
    pretend_rig(monkeypatch, Rig(Host(96, 16, 60, 3), (replace(GPUS[0], used_mib=15000),)))
    assert start()[0].max_num_batched_tokens == 8192


@pytest.mark.parametrize(("gpus", "chosen"), [(None, 1), ("0", 0), ("0,1", None)])
def test_one_card_serves_if_the_machine_cannot_be_measured(start, gpus, chosen, monkeypatch, tmp_path):
    def fail():
        raise StrataError("No link.")

    monkeypatch.setattr(planning, "RigProbe", lambda *_: SimpleNamespace(result=fail, close=lambda: None))
    if chosen is None:
        with pytest.raises(SystemExit, match=r"No link\. One card, named with --strata-gpus"):
            start(strata_gpus=gpus)
    else:
        assert [each.card.index for each in start(strata_gpus=gpus, strata_helpers=None)[1]] == [chosen]
    assert not (tmp_path / "plans").exists()


def test_a_launch_is_plain_json_whatever_the_files_are_called(start, tmp_path):
    (model := tmp_path / os.fsdecode(b"\xff.gguf")).symlink_to(tiny_model("qwen3moe").gguf)
    args, _ = start(model=str(model), strata_gpus="0", strata_trace=str(model.with_suffix(".trace")))
    args.additional_config = json.loads(json.dumps(args.additional_config))
    launch = Launch.of(args)
    assert (launch.model.files[0].name, launch.trace) == (str(model), model.with_suffix(".trace"))
    with pytest.raises(pydantic.ValidationError, match="frozen"):
        launch.cache = 1


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"strata_gpus": "0", "strata_split": "20"}, "makes 2 stages, but only 1 of the cards"),
        ({"strata_gpus": "0", "strata_helpers": "1"}, "--strata-helpers: '1' is not among the cards"),
        ({"strata_gpus": "0", "strata_reserve": "1G,2G"}, "--strata-reserve gives 2 sizes for 1 card"),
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
    pretend_rig(monkeypatch, Rig(Host(96, 16, 60, 3), ()))
    monkeypatch.setattr(engine_config, "use_cpu", lambda: None)
    assert [each.layers for each in start(strata_split="5,6")[1]] == [range(5), range(5, 6), range(6, 48)]
    with pytest.raises(SystemExit, match="there is no layer 48"):
        start(strata_split="48")
    os.environ["VLLM_PP_LAYER_PARTITION"] = "24,24"
    with pytest.raises(SystemExit, match="VLLM_PP_LAYER_PARTITION does not work"):
        start(strata_split="5")


def test_a_probe_that_fails_says_why(tmp_path):
    with pytest.raises(StrataError, match="could not be measured for a plan: No NVIDIA GPU is visible"):
        RigProbe([replace(CARDS[0], uuid="GPU-none")], tmp_path).result()


def test_each_replica_starts_with_its_own_card_and_launch(start, monkeypatch):
    hooked = []
    monkeypatch.setattr(independent_replicas, "apply", hooked.append)
    monkeypatch.setattr(replica_choice, "apply", lambda make_router: None)
    args, _ = start(data_parallel_size=2, headless=False, master_addr="192.0.2.1")

    assert (args.distributed_executor_backend, os.environ["VLLM_WORKER_MULTIPROC_METHOD"]) == ("uni", "spawn")
    assert args.master_addr == "127.0.0.1"
    for index in (0, 1):
        with hooked[0](args, index):
            [stage] = Launch.of(args).stages
            assert (os.environ["CUDA_VISIBLE_DEVICES"], stage.card.index) == (str(index), index)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "1"  # the older


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"data_parallel_size": 3}, "3 replicas on this machine cannot have equal numbers of its 2 cards"),
        ({"data_parallel_size": 3, "nnodes": 2}, "no multiple of the 2 nodes"),
        ({"data_parallel_size": 2, "data_parallel_size_local": 1}, "--data-parallel-size-local must be 2"),
        ({"data_parallel_size": 2, "api_server_count": 2}, "--api-server-count does not work"),
    ],
)
def test_replicas_that_cannot_work_are_refused(start, given, message):
    with pytest.raises(SystemExit, match=message):
        start(**given, headless=False)


def test_a_later_node_shows_vllm_its_own_card_and_takes_the_oldest_cards_dtype(start, monkeypatch):
    turing = Rig(Host(64, 4, 45, 3), (replace(GPUS[0], capability=(7, 5)),))

    def plan_together(args, settings, checkpoint, spec, offer):
        cluster = Cluster((turing, offer.rig), Network(0.117, 0.15))
        return make_cluster_plan(spec, cluster, [PlanOptions(), offer.options])

    monkeypatch.setattr(deciding, "plan_together", plan_together)
    monkeypatch.setattr("strata_vllm.launch.nodes.together.follow_first_node", lambda args: None)
    monkeypatch.setattr(multi_node, "apply", lambda executor: None)
    monkeypatch.setattr(headless_exit, "apply", lambda *hooks: None)
    model = str(tiny_model("qwen3moe").gguf)
    args, stages = start(model=model, nnodes=2, node_rank=1, headless=True, strata_gpus="1", strata_cpu_threads="9")

    assert [(stage.node, stage.card.index, stage.shared_cpu_threads) for stage in stages] == [(0, 0, 3), (1, 1, 9)]
    assert (os.environ["CUDA_VISIBLE_DEVICES"], args.dtype, Launch.of(args).cpu_threads) == ("1", "float16", 9)


def test_the_context_is_fitted_to_the_replica_whose_paged_kv_has_least_ram(start, monkeypatch):
    def plans(*args, **kwargs):
        first, second = stock(*args, **kwargs)
        return [first, replace(second, kv_paging=KvPaging(1024, 5000))]

    stock = planning.Planner.plans
    monkeypatch.setattr(planning.Planner, "plans", plans)
    monkeypatch.setattr(engine_config.replicas, "start_apart", lambda *args: None)
    args, _ = start(data_parallel_size=2, headless=False)

    assert Launch.of(args).kv_paging.ram_tokens == 5000
