"""Every class of vLLM's with experts is served, with a test behind it, or refused by name from its config."""

import json

import pytest

from benchmarks.accuracy import class_list
from strata_placement.catalog import shoppers_rig
from strata_placement.errors import PlanError
from strata_placement.options import PlanOptions
from strata_placement.planner import make_plan
from strata_vllm.errors import StrataError
from strata_vllm.launch.finding.locate import open_checkpoint
from strata_vllm.models.common.classes import TRY_ANYWAY, is_listed, verdict_on
from strata_vllm.models.common.family import GgufFamily, families
from strata_vllm.models.common.overriding import with_overrides
from strata_vllm.models.common.safetensors_model import read_config
from tests.support.tiny_classes import TINY, write_tiny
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


def test_a_family_is_planned_with_prompt_graphs_if_vllm_cuts_all_its_classes():
    from vllm.config.vllm import _QWEN3_5_ARCHITECTURES, DEFAULT_BREAKABLE_CUDAGRAPH_ARCHITECTURES

    cut = DEFAULT_BREAKABLE_CUDAGRAPH_ARCHITECTURES | _QWEN3_5_ARCHITECTURES
    for family in families():
        assert family.has_prompt_graphs == cut.issuperset(family.classes or family.refusals), family


@pytest.mark.parametrize(
    ("name", "fields", "sizes"),
    [
        ("GraniteMoeHybridForCausalLM", {"layer_types": ["mamba"], "mamba_d_state": 64}, {"state_bytes": 4 * 256 * 68}),
        ("Lfm2MoeForCausalLM", {"layer_types": ["conv"]}, {"state_bytes": 2 * 128 * 3}),
        ("Lfm2MoeForCausalLM", {"layer_types": ["full_attention"]}, {}),
        (
            "Gemma4ForCausalLM",
            {"layer_types": ["full_attention"], "num_global_key_value_heads": 2, "attention_k_eq_v": True},
            {"kv_values": 2 * 2 * 512},
        ),
    ],
)
def test_the_plan_is_told_of_a_layers_own_cache(name, fields, sizes):
    assert verdict_on(name).family.cache_sizes({"hidden_size": 128} | fields, 0) == sizes


def test_gemma_is_refused_on_a_card_whose_shared_memory_is_too_small_for_its_heads(tmp_path):
    write_tiny("Gemma4ForCausalLM", tmp_path)

    with pytest.raises(PlanError, match=r"Turing card .* One RTX 30 card or newer"):
        make_plan(open_checkpoint(str(tmp_path)).spec, shoppers_rig(["2080ti"], 32 << 30), PlanOptions())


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
        ("InternVLChatModel", {"text_config": {}, "llm_config": {"num_experts": 8}}, "class 'InternVLChatModel'"),
        (None, {}, "names no class"),
        ("MixtralForCausalLM", {"hidden_act": "relu"}, "hidden_act in config.json is 'relu'"),
        (
            "MixtralForCausalLM",
            {"quantization_config": {"quant_method": "awq"}},
            "the model's BF16, FP8 or NVFP4 safetensors\\.",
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
