"""Keys that change llama.cpp's answers are followed or refused. The right values are from its source."""

import math
import re

import pytest

from strata_vllm.errors import StrataError
from strata_vllm.formats.gguf.header import read_header
from strata_vllm.formats.gguf.metadata import Metadata
from strata_vllm.formats.gguf.stop_tokens import read_stop_ids
from strata_vllm.launch.finding.locate import open_checkpoint
from strata_vllm.models.common.gguf_model import open_gguf
from tests.gguf.editing import Kind, editable
from tests.support import llama_cpp
from tests.support.tiny_models import END_OF_TEXT, tiny_model

KINDS = {bool: Kind.BOOL, int: Kind.INT32, float: Kind.FLOAT32, str: Kind.STRING}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}


def edited(architecture, tmp_path, keys):
    """Keys are the architecture's unless they say otherwise. None drops one."""
    model = editable(architecture)
    for key, value in keys.items():
        key = key if key.startswith(("general.", "tokenizer.")) else f"{architecture}.{key}"
        if value is None:
            model.drop(key)
        else:
            model.set(
                key, value, *([Kind.ARRAY, KINDS[type(value[0])]] if type(value) is list else [KINDS[type(value)]])
            )
    return model.write(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("keys", "rope"),
    [
        ({"rope.scaling.factor": 4.0}, {"rope_type": "linear", "factor": 4.0}),
        ({"rope.scale_linear": 2.0}, {"rope_type": "linear", "factor": 2.0}),
        ({"rope.scaling.factor": 0.0, "rope.scale_linear": 2.0}, {}),
        ({"rope.scaling.type": "none", "rope.scaling.factor": 4.0}, {}),
        ({"rope.scaling.type": "linear"}, {}),
        ({"rope.freq_base": None}, {"rope_theta": 10_000.0}),
        ({"rope.scaling.type": "yarn", "rope.scale_linear": 4.0}, YARN),
        ({"rope.scaling.attn_factor": 1.5}, YARN | {"factor": 1.0, "attention_factor": 1.5}),
        (
            {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.attn_factor": 1.5},
            YARN | {"attention_factor": 1.5 * (1 + 0.1 * math.log(4))},
        ),
    ],
)
def test_rope_keys(keys, rope, tmp_path):
    config = open_gguf(edited("qwen3moe", tmp_path, keys)).config
    assert config["rope_parameters"] == {"rope_theta": 5000.0, "rope_type": "default"} | rope


def test_the_context_ends_where_yarns_table_does(tmp_path):
    keys = {"rope.scaling.type": "yarn", "rope.scaling.factor": 2.0, "rope.scaling.original_context_length": 1000}
    assert open_gguf(edited("qwen3moe", tmp_path, keys)).config["max_position_embeddings"] == 2000


@pytest.mark.parametrize(
    ("keys", "is_adjusted"),
    [
        ({}, False),
        ({"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}, False),
        ({"rope.scaling.factor": 4.0}, True),
        ({"rope.scaling.attn_factor": 1.5}, True),
    ],
)
def test_state_that_was_saved_without_a_keys_effect_is_told_apart(keys, is_adjusted, tmp_path):
    assert bool(open_checkpoint(str(edited("qwen3moe", tmp_path, keys))).adjustments) == is_adjusted


@pytest.mark.parametrize(
    ("architecture", "keys"),
    [
        ("qwen35moe", {"attention.head_count_kv": [0, 0, 0, 2], "expert_used_count": [2] * 4}),
        ("qwen35moe", {"attention.recurrent_layers": None, "full_attention_interval": None}),
        ("qwen4exp", {"attention.compress_ratios": 4}),
        ("qwen3moe", {"attention.causal": True, "pooling_type": 0, "expert_group_count": 1}),
        ("qwen3moe", {"expert_weights_scale": 2.5, "attention.scale": 0.5}),  # read only for other architectures
    ],
)
def test_other_spellings_of_the_same_model(architecture, keys, tmp_path):
    assert open_gguf(edited(architecture, tmp_path, keys)).config == open_gguf(tiny_model(architecture).gguf).config


def test_granites_scales_default_to_none(tmp_path):
    keys = {"attention.scale": 0.0, "embedding_scale": None, "residual_scale": None}
    config = open_gguf(edited("granitemoe", tmp_path, keys)).config
    assert [config[f"{name}_multiplier"] for name in ("attention", "embedding", "residual")] == [64**-0.5, 1, 1]


@pytest.mark.parametrize(
    ("architecture", "keys"),
    [
        ("qwen35moe", {"rope.scaling.factor": 4.0}),
        ("qwen3moe", {"rope.scaling.factor": 0.5}),
        ("qwen3moe", {"rope.scaling.attn_factor": 1.5, "rope.scaling.factor": 4.0}),
        ("qwen3moe", {"rope.dimension_count": 32}),
        ("granitemoe", {"rope.dimension_count": 32}),
        ("granitemoe", {"rope.scaling.finetuned": False}),
        ("qwen3moe", {"attention.value_length": 32}),
        ("qwen3moe", {"attention.causal": False}),
        ("qwen3moe", {"pooling_type": 3}),
        ("qwen3moe", {"classifier.output_labels": ["yes", "no"]}),
        ("qwen3moe", {"expert_group_count": 4, "expert_group_used_count": 2}),
        ("qwen3moe", {"expert_used_count": [2, 2, 4, 2]}),
        ("qwen4exp", {"attention.compress_ratios": [0, 0, 8, 4]}),
        ("qwen3moe", {"tokenizer.ggml.suppress_tokens": [7]}),
        ("qwen3moe", {"tokenizer.ggml.metaspace.prepend_scheme": "first"}),
        ("qwen3moe", {"general.sampling.mirostat": 2}),
        ("qwen3moe", {"general.sampling.xtc_probability": 0.5}),
        ("qwen3moe", {"general.sampling.sequence": "temperature;top_k"}),
        ("qwen3moe", {"general.sampling.penalty_last_n": 64, "general.sampling.penalty_repeat": 1.1}),
    ],
)
def test_a_key_that_cannot_be_followed_is_refused_by_name(architecture, keys, tmp_path):
    with pytest.raises(StrataError, match=rf"sets '(\w+\.)?{next(iter(keys))}' to .*, but Strata "):
        open_gguf(edited(architecture, tmp_path, keys))


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.set("{arch}.rope.dimension_sections", [3, 3, 2]),
        lambda m: m.drop("blk.0.ssm_dt.bias").add("blk.0.ssm_dt", 6),
        lambda m: m.add("v.blk.0.attn_q.weight", 32, 32),
        lambda m: m.set("{arch}.ssm.v_head_reordered", True, Kind.BOOL),
    ],
)
def test_ollamas_layout_is_refused_for_what_it_is(change, tmp_path):
    with pytest.raises(StrataError, match="layout of Ollama's own converter"):
        open_gguf(change(editable("qwen35moe")).write(tmp_path / "sha256-0123"))


def stop_texts(tokens, **ids):
    keys = Metadata(None, {f"{role}_token_id": index for role, index in ({"eos": 0} | ids).items()})
    return [tokens[index] for index in read_stop_ids(keys, tokens)]


def test_every_text_that_ends_a_reply_in_llama_cpps_source_ends_ours():
    source = (llama_cpp.source() / "src" / "llama-vocab.cpp").read_text()
    ends = source[source.index("special_eog_ids.clear();") : source.index("special_eog_ids.insert(t.second)")]
    markers = source[source.index("// find FIM_PAD token") : source.index("// auto-detect unused tokens")]
    texts = re.findall(r'^ *\|\| t\.first == "(.+?)"', ends + markers, re.MULTILINE)
    assert len(texts) > 30
    for text in texts:
        assert stop_texts(["the end", "a word", text]) == ["the end", text]


def test_texts_that_end_no_reply_beside_others():
    assert stop_texts(["<|return|>", "<|end|>", "<|call|>"]) == ["<|return|>", "<|call|>"]
    assert stop_texts(["<eos>", "</s>", "<|tool_response>"]) == ["<eos>", "<|tool_response>"]
    assert stop_texts(["<eos>", "<PAD>", "filler"], fim_pad=2) == ["<eos>", "filler"]


def test_the_ends_of_a_real_vocabulary():
    """llama.cpp lists these as its EOG tokens when it loads the file."""
    path = llama_cpp.source() / "models" / "ggml-vocab-refact.gguf"
    keys = Metadata(path, read_header(path).metadata).under("tokenizer.ggml")
    assert read_stop_ids(keys, keys.array("tokens", str)) == [0, 4, 18]


def test_the_end_of_a_turn_ends_a_reply_whatever_the_file_names(tmp_path):
    model = open_gguf(edited("qwen3moe", tmp_path, {"tokenizer.ggml.eos_token_id": END_OF_TEXT}))
    assert model.generation_config["eos_token_id"] == [END_OF_TEXT, END_OF_TEXT + 2]
