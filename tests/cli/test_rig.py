"""NVML and the CUDA driver are pretended. The RAM and the disk are really timed."""

import json
import re
from unittest.mock import Mock

import pytest

from benchmarks.pack.spec import PackSpec
from benchmarks.pack.writer import write_pack
from strata_placement.rig_file import parse_rig
from strata_vllm.cli.main import main
from strata_vllm.device import cards
from strata_vllm.launch import planning
from strata_vllm.launch.probing.rig import probe_rig
from tests.support.pretended_cards import CARDS, pretend_cards
from tests.support.tiny_models import tiny_model


@pytest.fixture
def cuda(monkeypatch, tmp_path):
    return pretend_cards(monkeypatch, tmp_path)


def test_it_prints_a_rig_file_with_the_makers_figures(cuda, tmp_path, capsys):
    main(["rig"])
    rig = parse_rig(capsys.readouterr().out)
    assert [(gpu.sms, gpu.memory_gbps, gpu.link_gbps, gpu.used_mib) for gpu in rig.gpus] == [
        (68, 616, 1.6, 400),
        (128, 1008, 25, 400),
    ]
    assert [gpu.uuid for gpu in rig.gpus] == [card.uuid for card in CARDS]
    assert not list(tmp_path.iterdir())


def test_hidden_cards_keep_their_places_and_are_neither_touched_nor_planned(cuda, tmp_path, monkeypatch, capsys):
    write_pack(tmp_path / "m.gguf", PackSpec(layers=4, experts=16, vocab=1024), header_only=True)
    monkeypatch.setattr("strata_vllm.device.machine.available_ram", lambda: 64 << 30)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    monkeypatch.setattr(planning, "RigProbe", lambda _, folder: Mock(result=lambda: probe_rig(folder)))
    capsys.readouterr()
    main(["plan", str(tmp_path / "m.gguf"), "--json"])
    plan = json.loads(capsys.readouterr().out)
    assert (plan["stages"][0]["gpu"], plan["stages"][0]["budget_mib"], plan["idle"]) == (1, 24164, [0])
    assert cuda.opened == [1] and not (tmp_path / "strata").exists()
    with pytest.raises(SystemExit, match=r"GPU 0 .* CUDA_VISIBLE_DEVICES hides"):
        main(["plan", str(tmp_path / "m.gguf"), "--strata-gpus", "0,1"])


def test_a_full_card_is_named_and_let_go(cuda):
    cuda.failing = "cuMemAlloc_v2"
    with pytest.raises(SystemExit, match=r"The link of GPU 0 .* cannot be timed: cuMemAlloc_v2 gave CUDA error 2"):
        main(["rig"])
    assert cuda.calls[-3:] == ["cuMemFreeHost", "cuCtxPopCurrent_v2", "cuDevicePrimaryCtxRelease_v2"]


def test_a_disk_that_cannot_be_written(cuda, tmp_path):
    with pytest.raises(SystemExit, match=r"The disk cannot be timed in .*none: No such file"):
        main(["rig", "--disk", str(tmp_path / "none")])


def test_with_no_gpu_it_says_what_to_do(monkeypatch, capsys):
    monkeypatch.setattr(cards, "list_cards", list)
    with pytest.raises(SystemExit, match=r"No NVIDIA GPU is visible.*--rig"):
        main(["rig"])
    main(["plan", str(tiny_model("granitemoe").gguf)])
    assert re.search(r"layers 0-3 on the CPU.*The CPU, .*No GPU is visible.* --rig", capsys.readouterr().out, re.DOTALL)
