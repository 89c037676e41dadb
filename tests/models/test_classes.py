"""Every class of vLLM's with experts is served, with a test behind it, or refused by name from its config."""

import json

import pytest

from benchmarks.accuracy import class_list
from strata_vllm.errors import StrataError
from strata_vllm.launch.finding.locate import open_checkpoint
from strata_vllm.models.common.classes import TRY_ANYWAY, is_listed, verdict_on
from strata_vllm.models.common.family import GgufFamily, families
from strata_vllm.models.common.overriding import with_overrides
from strata_vllm.models.common.safetensors_model import read_config
from tests.support.tiny_classes import TINY
from tests.support.tiny_models import tiny_model


def test_every_class_with_experts_is_accounted_for():
    found = class_list.classes_with_experts()
    assert {"Glm4MoeLiteForCausalLM", "InklingForCausalLM", "OlmoeForCausalLM"} < found
    assert sorted(name for name in found if not is_listed(name)) == []


def test_the_manual_has_todays_list():
    page = class_list.DOC.read_text()
    assert page == class_list.with_table(page), "Run python -m benchmarks.accuracy.class_list"


def test_a_served_class_has_a_tiny_model():
    """A family that is read from GGUF has tiny models of its own."""
    assert {name for each in families() if not isinstance(each, GgufFamily) for name in each.classes} <= set(TINY)
    assert all(verdict_on(name).family for name in TINY)


def config_of(tmp_path, name, **changes):
    config = json.loads((tiny_model("qwen3moe").folder / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"architectures": name and [name]} | changes))
    return tmp_path / "config.json"


def test_a_refused_class_is_named_before_its_format_and_its_files(tmp_path):
    (tmp_path / "model.safetensors").touch()
    for name in (name for each in families() for name in each.refusals if not verdict_on(name).family):
        config_of(tmp_path, name, quantization_config={"quant_method": "awq"})
        with pytest.raises(StrataError, match=f"'{name}'.* {verdict_on(name).cause}"):
            open_checkpoint(str(tmp_path))


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("NovelMoeForCausalLM", {}, f"'NovelMoeForCausalLM'.*{TRY_ANYWAY}=1"),
        (None, {}, "names no class"),
        ("MixtralForCausalLM", {"hidden_act": "relu"}, "hidden_act in config.json is 'relu'"),
        (
            "MixtralForCausalLM",
            {"quantization_config": {"quant_method": "awq"}},
            "the model's BF16 or FP16 safetensors",
        ),
    ],
)
def test_a_config_is_refused(name, changes, cause, tmp_path):
    with pytest.raises(StrataError, match=cause):
        read_config(config_of(tmp_path, name, **changes), "m")


def test_only_a_class_that_is_unchecked_may_be_tried(tmp_path, monkeypatch):
    monkeypatch.setenv(TRY_ANYWAY, "1")
    assert read_config(config_of(tmp_path, "NovelMoeForCausalLM"), "m")[0]["architectures"] == ["NovelMoeForCausalLM"]
    with pytest.raises(StrataError, match="no gate"):
        read_config(config_of(tmp_path, "NemotronHForCausalLM"), "m")


@pytest.mark.parametrize(
    ("name", "cause"), [("NemotronHForCausalLM", "no gate"), ("GptOssForCausalLM", "another family")]
)
def test_an_override_cannot_change_the_family(name, cause):
    with pytest.raises(StrataError, match=cause):
        with_overrides(open_checkpoint(str(tiny_model("qwen3moe").folder)), {"architectures": [name]})
