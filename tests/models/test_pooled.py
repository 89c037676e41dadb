"""Flint, GLM-5.3 and DeepSeek-V4, short of serving them. Building a model is slow, so quick tests use only the last."""

import argparse
import json
import os
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import gguf
import pytest
import regex
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer

from benchmarks.planning.sample_rigs import named_rig, read_model
from strata_placement.errors import PlanError
from strata_vllm.errors import StrataError
from strata_vllm.models.common.gguf_model import open_gguf
from tests.gguf.editing import Kind, editable
from tests.support import llama_cpp
from tests.support.planning import plan_for
from tests.support.tiny_models import END_OF_TEXT
from tests.support.tiny_pooled import PRE_TOKENIZERS, tiny_model

TEXTS = ["It's 12345 camelCase URLs\n\n  x=.foo(); //a", "東京2020タワーです, été  !!\r\n"]
FLAGS = Kind.ARRAY, Kind.BOOL


def case(architecture, *values):
    return pytest.param(architecture, *values, marks=() if architecture == "deepseek4" else pytest.mark.slow)


def edited(architecture):
    return editable(architecture, tiny_model(architecture).gguf)


@pytest.mark.parametrize("architecture", [case(each) for each in PRE_TOKENIZERS])
def test_the_config_comes_back(architecture, tmp_path):
    tiny = tiny_model(architecture)
    ours = AutoConfig.from_pretrained(open_gguf(tiny.gguf).write_model_folder(tmp_path)).to_dict()
    original = AutoConfig.from_pretrained(tiny.folder).get_text_config().to_dict()
    compared = original.keys() - {
        "_name_or_path",
        "architectures",
        "dtype",
        "use_sliding_window",
        "indexer_rope_interleave",
    }
    assert {key: ours.get(key) for key in compared} == {key: original[key] for key in compared}


@pytest.mark.parametrize(("architecture", "kind"), [case("flint", "FLINT"), case("deepseek4", "JOYAI_LLM")])
def test_text_is_cut_by_llama_cpps_patterns(architecture, kind, tmp_path):
    source = (llama_cpp.source() / "src" / "llama-vocab.cpp").read_text()
    listed = (
        source.split(f"case LLAMA_VOCAB_PRE_TYPE_{kind}:")[1]
        .split("regex_exprs = {")[1]
        .split("\n                };")[0]
    )
    patterns = [json.loads(line.strip().rstrip(",")) for line in listed.strip().splitlines()]
    folder = open_gguf(tiny_model(architecture).gguf).write_model_folder(tmp_path)
    splitter = AutoTokenizer.from_pretrained(folder).backend_tokenizer.pre_tokenizer
    for text in TEXTS:
        pieces = [text]
        for pattern in patterns:
            pieces = [part for piece in pieces for part in regex.split(f"({pattern})", piece) if part]
        assert [text[slice(*span)] for _, span in splitter.pre_tokenize_str(text)] == pieces


@pytest.mark.slow
def test_flint_ends_a_reply_where_the_user_or_a_tool_would_speak():
    assert {END_OF_TEXT + 6, END_OF_TEXT + 7} <= set(open_gguf(tiny_model("flint").gguf).vocabulary.stop_ids)


@pytest.mark.parametrize(
    ("architecture", "key", "entry"),
    [
        case("flint", "attention.rope_pattern", ([True] * 4, *FLAGS)),
        case("flint", "expert_weights_scale", (2.5, Kind.FLOAT32)),
        case("glm5-next", "attention.indexer.types", ([True, True, True, False], *FLAGS)),
        case("glm5-next", "attention.indexer.kpool", (3, Kind.UINT32)),
        case("glm5-next", "kda.gate_lower_bound", (1.0, Kind.FLOAT32)),
        case("deepseek4", "attention.compress_ratios", ([0, 8, 0, 4], Kind.ARRAY, Kind.INT32)),
        case("deepseek4", "attention.key_length", (96, Kind.UINT32)),
        case("deepseek4", "hyper_connection.count", (2, Kind.UINT32)),
        case("deepseek4", "swiglu_clamp_exp", ([7.0, 7.0, 7.0, 10.0], Kind.ARRAY, Kind.FLOAT32)),
        case("deepseek4", "swiglu_clamp_shexp", (7.0, Kind.FLOAT32)),
        case("deepseek4", "expert_gating_func", (2, Kind.UINT32)),
    ],
)
def test_a_key_that_cannot_be_followed_is_named(architecture, key, entry, tmp_path):
    with pytest.raises(StrataError, match=key):
        open_gguf(edited(architecture).set(f"{{arch}}.{key}", *entry).write(tmp_path / "m.gguf"))


def test_a_table_of_routes_comes_back_and_may_name_only_experts_that_exist(tmp_path):
    name, tiny = "model.layers.0.ffn.gate.tid2eid", tiny_model("deepseek4")
    original = load_file(tiny.folder / "model.safetensors")[name.removeprefix("model.")]
    assert torch.equal(open_gguf(tiny.gguf).dense[name].read_float(), original.float())
    model = edited("deepseek4")
    model.tensors["blk.0.ffn_gate_tid2eid.weight"] = (original + 1).int().numpy(), gguf.GGMLQuantizationType.I32
    with pytest.raises(StrataError, match=r"ffn_gate_tid2eid.* experts that the model lacks"):
        open_gguf(model.write(tmp_path / "m.gguf")).dense[name].read_float()


@pytest.mark.parametrize("architecture", [case(each) for each in PRE_TOKENIZERS])
def test_the_plan_takes_an_rtx_30_card_and_refuses_an_rtx_20(architecture):
    model, rig = read_model(tiny_model(architecture).gguf), named_rig("four-equal")
    ampere, turing = (replace(rig, gpus=(replace(rig.gpus[0], capability=each),)) for each in ((8, 6), (7, 5)))
    assert plan_for(model, ampere, max_model_len=None).context == 4096
    with pytest.raises(PlanError, match=r"Turing.*RTX 30"):
        plan_for(model, turing, max_model_len=None)


def test_the_plan_leaves_vllm_room_for_the_windows_of_two_chunks():
    """With Flint's layers of attention."""
    model, rig = read_model(tiny_model("deepseek4").gguf), named_rig("four-equal")
    full, sliding = replace(model.layers[0], kv_values=1024), replace(model.layers[0], kv_values=0, window_values=1024)
    model = replace(model, layers=(full,) * 14 + (sliding,) * 35, context=1 << 20)
    plan = plan_for(model, replace(rig, gpus=rig.gpus[:1]), max_model_len=None)
    held = plan.stages[0].ledger
    wanted = 2048 * (14 * plan.longest_context + 42 * 2 * plan.largest_chunk)
    assert (
        plan.largest_chunk == 8192 and 0.7 < wanted / (plan.stages[0].card.budget - held.reserve - held.runtime) <= 0.75
    )


def test_flags_that_pools_cannot_follow_are_refused():
    from strata_vllm.launch.unsupported import refuse_with_pools

    with pytest.raises(PlanError, match="--kv-cache-dtype"):
        plan_for(
            read_model(tiny_model("deepseek4").gguf), named_rig("four-equal"), max_model_len=None, kv_cache_dtype="fp8"
        )
    usual = {"dtype": "auto", "kv_cache_dtype": "auto", "block_size": 256, "prefix_match_unit": None, "disk_cache": 0}
    refuse_with_pools(*[SimpleNamespace(**usual)] * 2)
    for name, value in (("dtype", "float16"), ("block_size", 16), ("prefix_match_unit", 16), ("disk_cache", 1)):
        with pytest.raises(StrataError, match=name.replace("_", "-")):
            refuse_with_pools(*[SimpleNamespace(**usual | {name: value})] * 2)


@pytest.mark.parametrize("asked", [{}, {"enable_thinking": True}, {"thinking": True}])
def test_deepseeks_parsers_read_what_its_template_writes(asked, tmp_path):
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.parser import ParserManager

    from strata_vllm.api import defaults, serving

    serving.patch_parsers()
    model = open_gguf(tiny_model("deepseek4").gguf)
    unset = "tokenizer tokenizer_revision chat_template skip_tokenizer_init tool_call_parser reasoning_parser"
    args = argparse.Namespace(
        **dict.fromkeys([*unset.split(), "default_chat_template_kwargs", "enable_prompt_tokens_details"]),
        model=str(model.write_model_folder(tmp_path)),
        additional_config={},
        middleware=[],
        structured_outputs_config=SimpleNamespace(reasoning_parser=""),
    )
    with mock.patch.dict(os.environ):
        defaults.set_server_defaults(args, model.family.parsers)
    tokenizer, options = AutoTokenizer.from_pretrained(args.model), args.default_chat_template_kwargs | asked
    call = {"type": "function", "function": {"name": "edit", "arguments": {"path": "a.py", "line": 3}}}
    chat = [{"role": "user", "content": "Fix it."}]
    reply = {"role": "assistant", "reasoning_content": "Hm.", "content": "I will.", "tool_calls": [call]}
    tools = [{"type": "function", "function": {"name": "edit", "parameters": {"type": "object", "properties": {}}}}]
    prompt = tokenizer.apply_chat_template(chat, tools, add_generation_prompt=True, tokenize=False, **options)
    whole = tokenizer.apply_chat_template([*chat, reply], tools, tokenize=False, **options)
    text = whole.removeprefix(prompt).rpartition("<")[0]  # less the token that ends it

    request = ChatCompletionRequest(messages=[], tools=tools)
    make = ParserManager.get_parser(args.tool_call_parser, args.reasoning_parser, enable_auto_tools=True)
    parser = make(tokenizer, request.tools, chat_template_kwargs=options)
    reasoning, content, (parsed,) = parser.parse(text, request, True, tokenizer.encode(text))

    assert (reasoning or None, content.strip()) == ("Hm." if asked else None, "I will.")
    assert {"name": parsed.name, "arguments": json.loads(parsed.arguments)} == call["function"]
    cut = text[: text.index("a.py")]
    parser = make(tokenizer, request.tools, chat_template_kwargs=options)
    assert not parser.parse(cut, request, True, tokenizer.encode(cut))[2]
