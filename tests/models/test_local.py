import json
import os
import shutil
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file

from strata_vllm.errors import StrataError
from strata_vllm.launch.finding.locate import open_checkpoint
from tests.gguf.editing import companion, editable
from tests.support.tiny_models import ARCHITECTURES, tiny_drafted, tiny_model

LAYER_EXPERT_WEIGHTS = 16 * 3 * 64 * 128
EXPERT = "model.layers.2.mlp.experts.5.up_proj.weight"
COMPANIONS = {
    "multimodal projector": lambda: companion("clip"),
    "DFlash draft": lambda: companion("dflash"),
    "LoRA adapter": lambda: companion("qwen3moe", type="adapter"),
    "importance matrix": lambda: companion("imatrix", type="imatrix"),
    "only an MTP draft": lambda: editable("qwen35moe", tiny_drafted("qwen35moe").gguf),
}


def refusal(model):
    with pytest.raises(StrataError) as caught:
        open_checkpoint(str(model))
    return str(caught.value)


def sizes(model):
    checkpoint = open_checkpoint(str(model))
    return checkpoint.spec.expert_bytes, checkpoint.spec.largest_layer_expert_bytes, checkpoint.spec.dense_bytes


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny_model("qwen3moe").folder, tmp_path / "model")


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(edit(tensors), folder / "model.safetensors")


def split(folder):
    tensors, files = load_file(folder / "model.safetensors"), {}
    for index in range(2):
        names, file = list(tensors)[index::2], f"model-0000{index + 1}-of-00002.safetensors"
        save_file({name: tensors[name] for name in names}, folder / file)
        files |= dict.fromkeys(names, file)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return sorted(folder.glob("*.safetensors"))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_sizes(architecture):
    tiny = tiny_model(architecture)
    excluded = [".experts.", "put_linear.", "ple_embedding."] + ["embed_tokens"] * (architecture != "granitemoe")
    tensors = load_file(tiny.folder / "model.safetensors")
    dense = sum(2 * tensor.numel() for name, tensor in tensors.items() if not any(part in name for part in excluded))
    experts = sum(tensor.nbytes for name, tensor in tensors.items() if ".experts." in name or "put_linear." in name)
    assert sizes(tiny.folder) == sizes(tiny.gguf) == (experts, 2 * LAYER_EXPERT_WEIGHTS, dense)
    _, layer_bytes, packed = sizes(tiny.quantized)
    assert layer_bytes == LAYER_EXPERT_WEIGHTS * 34 / 32
    assert dense * 34 / 64 < packed < dense * 0.7


def test_multimodal_checkpoint_is_described_by_its_text_model(tmp_path):
    original = tiny_model("qwen35moe").folder
    folder = shutil.copytree(original, tmp_path / "model")
    text = json.loads((folder / "config.json").read_text())
    del text["architectures"]
    outer = {"model_type": "qwen3_5_moe", "architectures": ["Qwen3_5MoeForConditionalGeneration"], "text_config": text}
    (folder / "config.json").write_text(json.dumps(outer))
    extras = {name: torch.ones(99) for name in ("model.visual.pos_embed.weight", "mtp.layers.0.mlp.experts.down_proj")}
    edit_tensors(folder, lambda old: {k.replace("model.", "model.language_model."): v for k, v in old.items()} | extras)
    assert sizes(folder) == sizes(original)
    assert open_checkpoint(str(folder)).config == text | {"architectures": outer["architectures"]}


def test_home_and_upper_case_suffix(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    shards = [shard.rename(shard.with_suffix(".GGUF")) for shard in editable("qwen3moe").write_shards(tmp_path)]
    assert open_checkpoint(f"~/{shards[1].name}").path == open_checkpoint("~").path == shards[0]


def test_folder_of_gguf_files(tmp_path):
    assert "no safetensors and no GGUF" in refusal(tmp_path)
    shards = editable("qwen3moe").write_shards(tmp_path / "BF16")
    for number, file in enumerate(COMPANIONS.values()):
        file().write(tmp_path / f"{number}.gguf")
    companion("novel").write(tmp_path / "novel.gguf")
    for name in ("failed.gguf", "._m.gguf", "config.json"):
        (tmp_path / name).touch()
    assert open_checkpoint(str(tmp_path)).path == shards[0]
    editable("qwen3moe").write(tmp_path / "mmproj.gguf")
    assert "2 GGUF models: 'BF16/m-00001-of-00003.gguf', 'mmproj.gguf'" in refusal(tmp_path)


@pytest.mark.parametrize("kind", COMPANIONS)
def test_a_companion_is_refused_for_what_it_is(tmp_path, kind):
    assert kind in refusal(COMPANIONS[kind]().write(tmp_path / "model.gguf"))
    assert "holds no safetensors and no GGUF model" in refusal(tmp_path)


def test_a_folders_only_model_gives_its_own_refusal(tmp_path):
    companion("clip").write(tmp_path / "a.gguf")
    companion("novel").write(tmp_path / "b.gguf")
    os.truncate(editable("qwen3moe").write(tmp_path / "m.gguf"), 1 << 20)
    assert "m.gguf is truncated" in refusal(tmp_path)


@pytest.mark.parametrize("endings", [(".part1of2", ".part2of2"), ("-split-a", "-split-b"), (".001", ".002")])
def test_a_file_in_pieces_is_refused_with_the_command_that_joins_it(tmp_path, endings):
    data, whole = tiny_model("qwen3moe").gguf.read_bytes(), tmp_path / "my model's.gguf"
    pieces = [whole.with_name(whole.name + ending) for ending in endings]
    for piece, part in zip(pieces, (data[:99_999], data[99_999:]), strict=True):
        piece.write_bytes(part)

    (message,) = {refusal(given) for given in (*pieces, whole, tmp_path)}

    subprocess.run(message.partition("give the result: ")[2], shell=True, check=True)
    assert open_checkpoint(str(tmp_path)).path == whole
    assert whole.read_bytes() == data


def test_a_missing_shard_of_the_ngram_table_is_named(tmp_path):
    folder = shutil.copytree(tiny_model("qwen4exp").folder, tmp_path / "model")
    edit_tensors(folder, lambda tensors: {k: v for k, v in tensors.items() if "shard_1." not in k})
    assert "lacks the tensor 'model.layers.1.ple.ple_embedding.ngram_embedding.shard_1.weight'" in refusal(folder)


@pytest.mark.parametrize("model", ["", "nothing", "models/nothing.gguf", "./a/b", "/no/such/folder", "~/no/such"])
def test_missing_path(model):
    assert f"no file or folder {model!r}" in refusal(model)


def test_one_file_of_a_folder(folder):
    assert f"Give its folder, {folder}" in refusal(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "qwen3", "num_experts": None, "num_local_experts": None}, "dense model ('qwen3')"),
        ({"quantization_config": {"quant_method": "awq"}}, "format that Strata lacks: 'awq'"),
        ({"quantization": {"bits": 4}}, "format that Strata lacks"),
        ({"model_type": "novel_moe"}, "unknown architecture 'novel_moe'"),
        ({"num_hidden_layers": "4"}, "num_hidden_layers in config.json is '4'"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers in config.json is 1000000000000"),
        ({"num_hidden_layers": 5}, "layer 4's experts have 0 weights"),
        ({"num_attention_heads": "4"}, "num_attention_heads in config.json is '4'"),
        ({"moe_intermediate_size": 32}, "but config.json implies 196,608"),
    ],
)
def test_bad_config(folder, changes, cause):
    edit_config(folder, **changes)
    assert cause in refusal(folder)


@pytest.mark.parametrize(("content", "cause"), [(None, "Cannot read"), ("{", "not valid JSON"), ("[]", "not a JSON")])
def test_unreadable_config(folder, content, cause):
    (folder / "config.json").unlink()
    if content:
        (folder / "config.json").write_text(content)
    assert cause in refusal(folder)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda tensors: tensors | {EXPERT: tensors[EXPERT].to(torch.float8_e4m3fn)}, "is F8_E4M3"),
        (lambda tensors: {k: v for k, v in tensors.items() if k != EXPERT}, "layer 2's experts have 385,024 weights"),
        (lambda tensors: {k: v for k, v in tensors.items() if "experts" not in k}, "no routed experts"),
    ],
)
def test_bad_tensors(folder, edit, cause):
    edit_tensors(folder, edit)
    assert cause in refusal(folder)


@pytest.mark.parametrize("has_index", [True, False])
def test_truncated_and_missing_shard(folder, has_index):
    whole, shards = sizes(folder), split(folder)
    if not has_index:
        (folder / "model.safetensors.index.json").unlink()
    assert sizes(folder) == whole
    os.truncate(shards[1], shards[1].stat().st_size - 1)
    assert f"{shards[1]} is truncated" in refusal(folder)
    shards[1].unlink()
    assert f"lacks 1 of the model's 2 shards: '{shards[1].name}'" in refusal(folder)


def test_shard_without_its_tensors(folder):
    shutil.copy(*split(folder))
    assert "lacks tensors that its index lists" in refusal(folder)
