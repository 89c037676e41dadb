"""What the server's first process checked is what the others load, whatever happens to the names in between."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors import safe_open

from strata_vllm.errors import StrataError
from strata_vllm.formats.gguf.weights import read_bytes
from strata_vllm.formats.held_files import hand_over, hold, take_over
from strata_vllm.launch.finding.draft import with_draft
from strata_vllm.launch.finding.locate import open_checkpoint
from strata_vllm.layers.file_views import FileViews
from strata_vllm.models.common.handover import hand_over_checkpoint, take_over_checkpoint
from tests.gguf.editing import editable
from tests.support.tiny_models import tiny_drafted, tiny_model


def replace(path):
    path.with_name("new").write_bytes(b"another file")
    path.with_name("new").replace(path)


def test_another_process_reads_the_file_that_was_held(tmp_path):
    (tmp_path / "m").write_bytes(b"weights")
    record = hand_over(hold(tmp_path / "m")).model_dump_json()
    replace(tmp_path / "m")
    code = "import sys; from strata_vllm.formats.held_files import *"
    code += "; f = take_over(OpenFile.model_validate_json(sys.argv[1]))"
    printed = subprocess.check_output([sys.executable, "-c", f"{code}; print(f, f.read_text())", record], text=True)
    assert printed == f"{tmp_path / 'm'} weights\n"


def test_without_the_holder_only_the_same_file_will_do(tmp_path):
    (tmp_path / "m").write_bytes(b"weights")
    record = hand_over(hold(tmp_path / "m")).model_copy(update={"link": str(tmp_path / "gone")})
    assert take_over(record).read_bytes() == b"weights"
    replace(tmp_path / "m")
    with pytest.raises(StrataError, match="m was replaced or removed"):
        take_over(record)


def test_shards_and_their_draft_outlive_their_folder(tmp_path):
    shards = editable("qwen35moe").write_shards(tmp_path / "model")
    shutil.copy(tiny_drafted("qwen35moe").gguf, tmp_path / "model")
    checked = with_draft(open_checkpoint(str(shards[0])), "auto")
    record = hand_over_checkpoint(checked, None)
    shutil.rmtree(tmp_path / "model")

    loaded = take_over_checkpoint(record, wants_draft=True)

    assert (loaded.path, loaded.draft.path, loaded.spec.expert_bytes) == (
        shards[0],
        checked.draft.path,
        checked.spec.expert_bytes,
    )
    for name, weight in open_checkpoint(str(tiny_model("qwen35moe").gguf)).gguf.dense.items():
        assert read_bytes(loaded.gguf.dense[name].parts[0]).equal(read_bytes(weight.parts[0]))
    assert take_over_checkpoint(record, wants_draft=False).draft is None


def test_a_tensor_is_located_in_safetensors_that_were_replaced(tmp_path):
    folder = shutil.copytree(tiny_model("qwen3moe").folder, tmp_path / "a model")
    record = hand_over_checkpoint(open_checkpoint(str(folder)), None)
    replace(folder / "model.safetensors")
    files = take_over_checkpoint(record, wants_draft=False).files

    with safe_open(os.fspath(files[1]), "pt") as tensors:
        tensor = tensors.get_tensor("model.layers.2.mlp.experts.5.up_proj.weight")
    file, offset = FileViews().locate(tensor, files)

    assert file.read_bytes()[offset:][: tensor.nbytes] == bytes(tensor.view(-1).view(dtype=torch.uint8).tolist())
    replace(folder / "config.json")  # vLLM reads that one by its name
    with pytest.raises(StrataError, match="a model was replaced or removed"):
        take_over_checkpoint(record, wants_draft=False)
