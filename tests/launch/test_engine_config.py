"""What becomes of vLLM's arguments on a machine with cards, which are pretended."""

import json
import os
import re
import subprocess
import sys
from argparse import Namespace
from dataclasses import fields

import pytest
from vllm.config import CUDAGraphMode
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from benchmarks.harness.server import ROOT
from strata_patches import hidden_packages
from strata_placement.rig import Gpu, Host, Rig
from strata_vllm.launch import deciding, engine_config, hooks
from strata_vllm.spec.launch import Launch
from tests.support.planning import pretend_rig
from tests.support.tiny_models import tiny_drafted, tiny_model

HOST = Host(96, 16, 60, 3)
GPUS = (
    Gpu("RTX 3060", 12288, (8, 6), 28, 1.78, 360, 26, 1024, "GPU-aa"),
    Gpu("RTX 5060 Ti", 16384, (12, 0), 36, 2.57, 448, 26, 1024, "GPU-ab"),
    Gpu("RTX 2080 Ti", 22528, (7, 5), 68, 1.55, 616, 12, 1024, "GPU-cc"),
)


@pytest.fixture(scope="module")
def full_size(tmp_path_factory):
    path = tmp_path_factory.mktemp("pack") / "sparse.gguf"
    command = [
        sys.executable,
        "-m",
        "benchmarks.pack.make",
        path,
        "--pack",
        "iq3_s",
        "--header-only",
        "--vocab",
        "4096",
    ]
    subprocess.run(command, cwd=ROOT, check=True)
    return str(path)


@pytest.fixture
def start(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(deciding, "check_needs", lambda settings: None)
    pretend_rig(monkeypatch, Rig(HOST, GPUS))
    monkeypatch.setattr(hidden_packages, "apply_inherited", lambda: None)
    monkeypatch.setattr(hooks, "register_loading_if_inherited", lambda: None)
    stock = EngineArgs()
    defaults = {field.name: getattr(stock, field.name) for field in fields(stock)}
    defaults |= {"model": str(tiny_model("qwen3moe").gguf), "plugin": "strata", "strata_state_dir": str(tmp_path)}

    def start(**given):
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        return hooks.from_command_line(Namespace(**defaults | {"strata_gpus": "1"} | given))

    return start


def test_without_the_flag_nothing_changes(start):
    args = start(plugin=None, strata_state_dir=None, strata_gpus=None, model="anything")
    assert (args.model, args.additional_config, args.worker_cls, args.quantization) == ("anything", {}, "auto", None)


def test_defaults_need_no_tuning(start):
    args = start(additional_config={"mine": 1})
    assert (args.max_model_len, args.max_num_seqs, args.max_num_batched_tokens) == (-1, 16, 32768)
    assert args.compilation_config.cudagraph_mode == CUDAGraphMode.FULL_AND_PIECEWISE
    assert args.compilation_config.decode_cudagraph_capture_request_sizes == [1, 2, 4, 8, 16]
    assert args.compilation_config.prefill_cudagraph_capture_token_sizes == [8, 64]
    assert args.served_model_name == [str(tiny_model("qwen3moe").gguf)]
    assert args.additional_config["mine"] == 1
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "1"


def test_the_users_own_values_stay(start):
    args = start(max_model_len=999, max_num_seqs=3, served_model_name=["m"], strata_gpus="gpu-AA")
    assert (args.max_model_len, args.max_num_seqs, args.served_model_name) == (999, 3, ["m"])
    assert args.compilation_config.decode_cudagraph_capture_request_sizes == [1, 2, 3]
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "0"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"plugin": None, "strata_cache": "1G"}, "--strata-cache needs --plugin strata"),
        ({"strata_gpus": "5"}, r"matches 0 cards. Choose from 0 \(RTX 3060\)"),
        ({"strata_gpus": "GPU-a"}, "matches 2 cards"),
        ({"tensor_parallel_size": 2}, "--tensor-parallel-size does not work with Strata"),
        ({"gpu_memory_utilization": 0.9}, "--strata-gpus 0:SIZE sets a cap"),
        ({"speculative_config": {"method": "eagle"}}, "--speculative-config"),
        ({"strata_disk_cache": "1G", "enable_prefix_caching": False}, "caching does not work with --strata-disk-cache"),
        ({"additional_config": {"strata": True}}, "must be a dictionary"),
        ({"strata_draft_tokens": "2", "strata_mtp": "off"}, "Leave one out"),
        ({"model": "/no/such.gguf"}, "There is no file or folder"),
    ],
)
def test_refusals_end_with_a_message(start, given, message):
    with pytest.raises(SystemExit, match=message):
        start(**given)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (
            {"strata_gpus": "0:4GiB"},
            r"RTX 3060\) is capped at 4,096 MiB, which is [\d,]+ MiB too little.*raise the cap",
        ),
        (
            {"strata_gpus": "0", "max_model_len": 262144, "strata_kv_resident": "all"},
            "has 11,264 MiB.*lower --max-model-len",
        ),
        ({"strata_gpus": "2"}, "no bfloat16"),
    ],
)
def test_a_card_that_cannot_start_the_model_is_refused_from_headers(start, full_size, given, message):
    with pytest.raises(SystemExit, match=message):
        start(model=full_size, **given)


def test_fp8_kv_halves_what_a_conversation_needs_of_the_card(start, full_size):
    whole = {"strata_kv_resident": "all"}

    def lacking(**given):
        with pytest.raises(SystemExit) as refusal:
            start(model=full_size, strata_gpus="0:4GiB", max_model_len=262144, strata_mtp="off", **whole, **given)
        return int(re.search(r"([\d,]+) MiB too little", str(refusal.value))[1].replace(",", ""))

    saved = 12 * 2 * 2 * 256 * 262144 // 2**20  # and up to a quarter of the room is kept from conversations
    assert saved <= lacking() - lacking(kv_cache_dtype="fp8") <= saved * 4 / 3


def test_workers_are_told_to_page_kv_and_the_context_ends_where_its_ram_does(start, full_size):
    args = start(model=full_size, strata_gpus="0", strata_ram="6GiB", strata_kv_resident="8K")
    config = Namespace(additional_config=json.loads(json.dumps(args.additional_config)))
    config.model_config = Namespace(max_model_len=262144)

    engine_config.fit_context_to_ram(config)

    paging = Launch.of(config).kv_paging
    assert paging.resident_tokens == 8192 and 100_000 < config.model_config.max_model_len == paging.ram_tokens < 262144


def test_fp8_kv_on_a_card_without_it_needs_the_users_own_back_end(start):
    with pytest.raises(SystemExit, match=r"fp8 needs an RTX 40 card .*RTX 3060.* --attention-backend FLASHINFER"):
        start(strata_gpus="0", kv_cache_dtype="fp8")
    args = start(strata_gpus="0", kv_cache_dtype="fp8", attention_backend="FLASHINFER")
    assert args.attention_backend == "FLASHINFER" and "STRATA_HIDDEN_PACKAGES" not in os.environ
    assert start(strata_gpus="1", kv_cache_dtype="fp8").attention_backend == AttentionBackendEnum.TRITON_ATTN
    assert os.environ["STRATA_HIDDEN_PACKAGES"] == "flashinfer cutlass"


def test_a_pascal_card_is_refused(start, monkeypatch):
    pretend_rig(monkeypatch, Rig(HOST, (Gpu("GTX 1080 Ti", 11264, (6, 1), 28, 1.58, 484, 12),)))
    with pytest.raises(SystemExit, match=r"GTX 1080 Ti\) cannot: it has compute capability 6.1.* RTX 20 .* CPU"):
        start(strata_gpus=None)


def test_sparse_attention_refuses_fp8_with_no_gpu(start, monkeypatch):
    pretend_rig(monkeypatch, Rig(HOST, ()))
    with pytest.raises(SystemExit, match="--kv-cache-dtype fp8 needs a GPU for this model"):
        start(model=str(tiny_model("qwen4exp").gguf), kv_cache_dtype="fp8", strata_gpus=None)


NGRAM = {"method": "ngram", "num_speculative_tokens": 2}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, ("strata_mtp", 3)),
        ({"strata_draft_tokens": "1"}, ("strata_mtp", 1)),
        ({"speculative_config": {"method": "mtp", "num-speculative-tokens": 2}}, ("strata_mtp", 2)),
        ({"speculative_config": NGRAM}, ("ngram", 2)),
        ({"strata_draft_tokens": "0"}, ()),
        ({"strata_mtp": "OFF"}, ()),
    ],
)
def test_drafting_follows_the_model_the_card_and_the_flags(start, full_size, given, expected):
    args = start(**{"model": full_size} | given)
    assert tuple((args.speculative_config or {}).values()) == expected
    assert Launch.of(args).model.has_draft == ("strata_mtp" in expected)


def test_replayed_states_are_refused_with_drafts(start):
    model = str(tiny_drafted("qwen4exp").folder)
    with pytest.raises(SystemExit, match="--use-replayssm does not work with Strata's drafts"):
        start(model=model, use_replayssm=True)
    assert start(model=model, use_replayssm=True, strata_mtp="off").speculative_config is None


def test_a_card_with_room_for_the_model_alone_starts_without_the_draft(start, full_size):
    def start_within(mib, **given):
        return start(model=full_size, strata_ram="4GiB", strata_gpus=f"0:{mib}MiB", **given)

    with pytest.raises(SystemExit) as refusal:
        start_within(4096)
    least = 4096 + int(re.search(r"([\d,]+) MiB too little", str(refusal.value))[1].replace(",", ""))
    assert start_within(least).speculative_config is None
    with pytest.raises(SystemExit, match=r"too little.*--strata-mtp off"):
        start_within(least, strata_draft_tokens="2")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"strata_draft_tokens": "2"}, "has no MTP block that Strata can run"),
        ({"strata_draft_tokens": "2", "speculative_config": NGRAM}, "both set the drafts"),
        ({"speculative_config": {"method": "mtp", "moe_backend": "x"}}, "moe_backend does not work"),
    ],
)
def test_drafts_that_cannot_be_had_are_refused(start, given, message):
    with pytest.raises(SystemExit, match=message):
        start(**given)
