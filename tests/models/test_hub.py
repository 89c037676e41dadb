"""The hub is a folder here; offline use runs huggingface_hub's own code on a cache that the test lays out."""

import json
import shutil
from types import SimpleNamespace
from unittest.mock import Mock

import huggingface_hub
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType
from huggingface_hub import errors
from safetensors.torch import save_file

from strata_vllm.errors import StrataError
from strata_vllm.formats.gguf.names import first_shards, quant_matches
from strata_vllm.launch.finding.draft import with_draft
from strata_vllm.launch.finding.locate import open_checkpoint
from tests.gguf.editing import Kind, companion, editable
from tests.support.mock_hub import MockHub, files_in
from tests.support.tiny_models import tiny_drafted, tiny_model

FILES = [
    "README.md",
    "M-Q4_K_M.gguf",
    "M-Q4_K_S.gguf",
    "M.BF16.GGUF",
    "M-IQ4_XS.gguf",
    "M-UD-IQ4_XS.gguf",
    "M-MXFP4_MOE.gguf",
    "M-Q8_0.gguf",
    "M-abliterated-Q8_0.gguf",
    "UD-Q4_K_XL/M-UD-Q4_K_XL-00002-of-00002.gguf",
    "UD-Q4_K_XL/M-UD-Q4_K_XL-00001-of-00002.gguf",
    "IQ3_S/model.gguf",
]


@pytest.mark.parametrize(
    ("quant", "file"),
    [
        ("q4_k_m", "M-Q4_K_M.gguf"),
        ("bf16", "M.BF16.GGUF"),
        ("IQ4_XS", "M-IQ4_XS.gguf"),
        ("UD-IQ4_XS", "M-UD-IQ4_XS.gguf"),
        ("MXFP4_MOE", "M-MXFP4_MOE.gguf"),
        ("ud-q4_k_xl", "UD-Q4_K_XL/M-UD-Q4_K_XL-00001-of-00002.gguf"),
        ("Q4_K_XL", "UD-Q4_K_XL/M-UD-Q4_K_XL-00001-of-00002.gguf"),
        ("iq3_s", "IQ3_S/model.gguf"),
        ("M-Q8_0.gguf", "M-Q8_0.gguf"),
    ],
)
def test_quant_names(quant, file):
    assert next(quant_matches(first_shards(FILES), quant)) == [file]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    return MockHub(tmp_path, monkeypatch)


@pytest.fixture
def remote(hub):
    return hub.repository("o/r")


def block():
    return editable("qwen35moe", tiny_drafted("qwen35moe").gguf)


@pytest.mark.parametrize("quant", ["Q4_K", "K_M", "F16", "Q4_XS"])
def test_part_of_a_name_lists_the_quants(remote, quant):
    for file in FILES:
        (remote / file).parent.mkdir(exist_ok=True)
        (remote / file).touch()
    companion("clip").write(remote / "mmproj-F16.gguf")
    with pytest.raises(StrataError, match=f"no quant '{quant}'. Choose from 'BF16', 'IQ3_S', 'IQ4_XS', 'MXFP4_MOE'"):
        open_checkpoint(f"o/r:{quant}")


def test_ambiguous_name_lists_the_files(remote):
    for name in ("M-Q8_0.gguf", "M-abliterated-Q8_0.gguf"):
        shutil.copy(tiny_model("qwen3moe").quantized, remote / name)
    with pytest.raises(StrataError, match=r"2 models in o/r: 'M-Q8_0.gguf', 'M-abliterated-Q8_0.gguf'"):
        open_checkpoint("o/r:Q8_0")


def test_only_the_named_quant_is_downloaded_and_only_once(hub, remote):
    shards = editable("qwen3moe").write_shards(remote / "BF16")
    (remote / "m-Q8_0.gguf").touch()
    assert open_checkpoint("o/r:bf16").path == hub.cache / "o/r/BF16" / shards[0].name
    assert hub.downloaded() == [f"o/r/BF16/{shard.name}" for shard in shards]
    hub.reads.clear()
    open_checkpoint("o/r:bf16", check=pytest.fail)
    assert not hub.reads


def test_companions_with_the_models_quant_are_told_by_their_headers(hub, remote):
    shutil.copy(tiny_model("qwen35moe").quantized, remote / "mmproj-is-only-my-name-Q8_0.gguf")
    companion("dflash").write(remote / "a-Q8_0.gguf")
    companion("clip").write(remote / "b-Q8_0.gguf")
    block().write(remote / "c-Q8_0.gguf")
    open_checkpoint("o/r:Q8_0")
    assert hub.downloaded() == ["o/r/mmproj-is-only-my-name-Q8_0.gguf"]


def test_a_header_of_several_megabytes_is_read_without_the_weights(hub, remote):
    model = editable("qwen3moe").set("general.description", "x" * 3_000_000, Kind.STRING)
    size = model.write(remote / "m-BF16.gguf").stat().st_size
    assert open_checkpoint("o/r:BF16").config["num_experts"] == 16
    assert hub.reads == [1 << 20, 3 << 20] and sum(hub.reads) < size


@pytest.mark.parametrize("folder", ["MTP", ".", "drafts/small"])
def test_the_smallest_draft_that_fits_is_downloaded_and_used(hub, remote, folder):
    editable("qwen35moe").write_shards(remote / "BF16", max_tensors=40)
    (remote / folder).mkdir(parents=True, exist_ok=True)
    for name in ("BF16", "Q4_K_M", "shared-Q4_K_M", "shared-Q8_0"):
        block().write(remote / folder / f"mtp-m-{name}.gguf")
    shutil.copy(tiny_drafted("qwen4exp").gguf, remote / folder / "mtp-other-Q2_K.gguf")
    open_checkpoint("o/r:bf16")
    assert not any("mtp-" in name for name in hub.downloaded())

    drafted = with_draft(open_checkpoint("o/r:bf16", mtp="auto"), "auto")

    assert drafted.draft.path == hub.cache / "o/r" / folder / "mtp-m-shared-Q4_K_M.gguf"
    assert sum("mtp-" in name for name in hub.downloaded()) == 1


@pytest.mark.parametrize(("setting", "file"), [("o/r", "mtp-m-Q4_0.gguf"), ("o/r:q8_0", "mtp-m-Q8_0.gguf")])
def test_a_local_model_takes_its_draft_from_a_repository(hub, remote, setting, file):
    shutil.copy(tiny_model("qwen35moe").quantized, remote / "m-Q8_0.gguf")
    for quant in ("Q4_0", "Q8_0"):
        block().write(remote / f"mtp-m-{quant}.gguf")
    drafted = with_draft(open_checkpoint(str(tiny_model("qwen35moe").gguf), mtp=setting), setting)
    assert drafted.draft.path == hub.cache / "o/r" / file
    assert hub.downloaded() == [f"o/r/{file}"]


@pytest.mark.parametrize(
    ("model", "setting", "cause"),
    [
        ("qwen4exp", "o/drafts", "^--strata-mtp: o/drafts/mtp-m-Q4_0.gguf is a draft for another model"),
        ("qwen35moe", "o/drafts:Q5_0", "no MTP file 'Q5_0'. Choose from 'Q4_0'"),
        ("qwen35moe", "o/r", "o/r has no file that holds only an MTP block"),
    ],
)
def test_a_wrong_draft_is_refused_before_the_model_is_downloaded(hub, remote, model, setting, cause):
    shutil.copy(tiny_model(model).quantized, remote / "m-Q8_0.gguf")
    block().write(hub.repository("o/drafts") / "mtp-m-Q4_0.gguf")
    with pytest.raises(StrataError, match=cause):
        open_checkpoint("o/r:Q8_0", mtp=setting)
    assert not hub.downloaded()


def with_a_ternary_tensor(model):
    name = list(model.tensors)[-1]
    model.tensors[name] = np.zeros((1, 54), np.uint8), GGMLQuantizationType.TQ1_0
    return model


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: m.set("general.architecture", "mixtral"), "00001-of-00003.gguf has the unsupported architecture"),
        (with_a_ternary_tensor, "00003-of-00003.gguf: tensor .* has the unsupported type TQ1_0"),
        (lambda m: m.drop("blk.3.attn_k.weight"), "00001-of-00003.gguf lacks the tensor 'blk.3.attn_k.weight'"),
    ],
)
def test_an_unfit_gguf_is_refused_from_its_headers(hub, remote, change, cause):
    change(editable("qwen3moe")).write_shards(remote, "m-F16")
    with pytest.raises(StrataError, match=f"^o/r/m-F16-{cause}"):
        open_checkpoint("o/r:F16")
    assert not hub.downloaded()


def test_a_download_that_the_disk_has_no_room_for_does_not_begin(hub, remote, monkeypatch):
    shards = editable("qwen35moe").write_shards(remote, "m-BF16", max_tensors=40)
    needed = sum(path.stat().st_size for path in [*shards, block().write(remote / "mtp-m.gguf")])
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=needed - 1))
    with pytest.raises(StrataError, match=r"The download takes .* free\. .*--download-dir"):
        open_checkpoint("o/r:BF16", mtp="auto")
    assert not hub.downloaded()

    open_checkpoint("o/r:BF16")  # what is cached needs no room
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=(remote / "mtp-m.gguf").stat().st_size))
    assert open_checkpoint("o/r:BF16", mtp="auto").fetched_draft


def test_the_revision_and_the_token_reach_every_request(hub, remote):
    editable("qwen3moe").write(remote / "m-BF16.gguf")
    open_checkpoint("o/r:BF16", revision="v2", token="secret")
    assert hub.credentials == {("v2", "secret")}


@pytest.mark.parametrize(
    ("files", "model", "cause"),
    [
        (["m-Q2_K.gguf", "m-Q8_0.gguf", "config.json"], "o/r", "Give o/r:QUANT, from 'Q2_K', 'Q8_0'"),
        (["m-Q2_K-00001-of-00002.gguf"], "o/r:Q2_K", "lacks 1 of the model's 2 shards"),
        (
            ["m.Q8_0.gguf.part1of2", "m.Q8_0.gguf.part2of2"],
            "o/r:Q8_0",
            "cat m.Q8_0.gguf.part1of2 m.Q8_0.gguf.part2of2 >",
        ),
        (["model.safetensors"], "o/r:Q2_K", "no GGUF model"),
        (["model.safetensors"], "o/r", "no config.json"),
        (["pytorch_model.bin"], "o/r", "no safetensors"),
    ],
)
def test_refused_from_the_list_of_files(hub, remote, files, model, cause):
    for file in files:
        (remote / file).touch()
    with pytest.raises(StrataError, match=cause):
        open_checkpoint(model)
    assert not hub.downloaded() and not hub.reads


def test_safetensors_repository(hub, remote):
    original = tiny_model("granitemoe").folder
    shutil.copytree(original, remote, dirs_exist_ok=True)
    (remote / "pytorch_model.bin").touch()
    assert open_checkpoint("o/r").path == hub.cache / "o/r"
    assert files_in(hub.cache / "o/r") == files_in(original)


@pytest.mark.parametrize(
    ("config", "cause"), [({"num_experts": 0, "num_local_experts": 0}, "o/r is a dense model"), ({}, "is F8_E4M3")]
)
def test_unfit_safetensors_are_refused_from_their_headers(hub, remote, config, cause):
    original = tiny_model("qwen3moe").folder
    (remote / "config.json").write_text(json.dumps(json.loads((original / "config.json").read_text()) | config))
    save_file({"lm_head.weight": torch.zeros(9).to(torch.float8_e4m3fn)}, remote / "model.safetensors")
    with pytest.raises(StrataError, match=cause):
        open_checkpoint("o/r")
    assert not hub.downloaded()


def fail_listing(monkeypatch, error):
    def list_repo_files(repo_id, **options):
        raise error

    monkeypatch.setattr(huggingface_hub, "list_repo_files", list_repo_files)


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (errors.RepositoryNotFoundError, "neither a path nor a Hugging Face repository"),
        (errors.GatedRepoError, "is gated"),
        (errors.RevisionNotFoundError, "no revision 'v9'"),
    ],
)
def test_hub_refusals(monkeypatch, error, cause):
    fail_listing(monkeypatch, error("", response=Mock(headers={})))
    with pytest.raises(StrataError, match=cause):
        open_checkpoint("o/r:Q8_0", revision="v9")


@pytest.mark.parametrize("is_network_down", [False, True])
def test_cache_serves_without_the_hub(tmp_path, monkeypatch, is_network_down):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    if is_network_down:
        fail_listing(monkeypatch, errors.HTTPError("down"))
    repo, commit = tmp_path / "models--o--r", "a" * 40
    snapshot = repo / "snapshots" / commit
    for folder in (snapshot, repo / "refs", repo / "blobs"):
        folder.mkdir(parents=True)
    (repo / "refs" / "main").write_text(commit)
    for number, shard in enumerate(editable("qwen3moe").write_shards(snapshot, "m-BF16")):
        shard.symlink_to(shard.rename(repo / "blobs" / str(number)))

    assert open_checkpoint("o/r:bf16", download_dir=str(tmp_path)).path == snapshot / "m-BF16-00001-of-00003.gguf"
    with pytest.raises(StrataError, match=r"cached copy of o/r .* has no quant 'Q8_0'. Choose from 'BF16'"):
        open_checkpoint("o/r:Q8_0", download_dir=str(tmp_path))
    with pytest.raises(StrataError, match="not in the Hugging Face cache"):
        open_checkpoint("o/other", download_dir=str(tmp_path))
