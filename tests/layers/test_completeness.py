import json
import subprocess
import sys

import pytest
from safetensors import safe_open

from benchmarks.harness.server import ROOT
from tests.support.tiny_models import tiny_drafted, tiny_model

# vLLM computes the hash's constants from the config. Experts and the table's shards are counted from the headers.
ELSEWHERE = (".experts.", "put_linear.", "layer_multipliers", "ngram_heads_", "ngram_embedding.shard_")


@pytest.mark.parametrize(
    "architectures", [["qwen35moe"], pytest.param(["qwen4exp", "qwen3moe", "granitemoe"], marks=pytest.mark.slow)]
)
def test_safetensors_without_any_one_tensor_are_refused_by_its_name(architectures, tmp_path):
    models = [(tiny_drafted if name in ("qwen35moe", "qwen4exp") else tiny_model)(name) for name in architectures]
    command = [sys.executable, "-m", "tests.support.without_each_tensor", tmp_path / "refusals.json"]
    subprocess.run([*command, *(model.folder for model in models)], check=True, cwd=ROOT)

    for model in models:
        refusals = json.loads((tmp_path / "refusals.json").read_text())[str(model.folder)]
        with safe_open(model.folder / "model.safetensors", "pt") as file:
            names = [name for name in file.offset_keys() if not any(map(name.count, ELSEWHERE))]
        expected = {name: f"{model.folder} lacks tensors that the model needs: {name!r}." for name in names}
        assert {name: str(refusals[name]).partition(" Download")[0] for name in names} == expected
