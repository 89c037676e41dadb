"""gpt-oss from a GGUF with the real vocabulary, through each chat route, with no network."""

import json

import numpy as np
import pytest
from openai_harmony import HarmonyEncodingName, load_harmony_encoding
from transformers.convert_slow_tokenizer import bytes_to_unicode

from benchmarks.harness.endpoint import Endpoint
from strata_vllm.formats.gguf.tokenizer import build_tokenizer
from strata_vllm.models.common.gguf_model import open_gguf
from tests.gguf.editing import editable
from tests.support import scripted
from tests.support.serving import serving
from tests.support.tiny_gpt_oss import tiny_gpt_oss

pytestmark = pytest.mark.slow

NUM_PLAIN, VOCAB, RETURN, CALL = 199_998, 201_088, 200_002, 200_012
THOUGHT = "<|channel|>analysis<|message|>Look<|end|><|start|>assistant"
CALLING = f"{THOUGHT}<|channel|>commentary to=functions.read<|message|>{{}}<|call|>"
SCHEMA = {"type": "object", "properties": {}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It has one layer, and Harmony's own vocabulary."""
    harmony, letters = load_harmony_encoding(HarmonyEncodingName.HARMONY_GPT_OSS), bytes_to_unicode()
    tokens = ["".join(letters[byte] for byte in harmony._inner.decode_bytes([rank])) for rank in range(NUM_PLAIN)]
    known = set(tokens)
    merges = [f"{t[:i]} {t[i:]}" for t in tokens for i in range(1, len(t)) if t[:i] in known and t[i:] in known]
    tokens += [harmony.decode([rank]) for rank in range(NUM_PLAIN, VOCAB)]
    model = editable("gpt-oss", tiny_gpt_oss("q8_0.gguf")).set("{arch}.block_count", 2)
    model.keep(lambda name: not name.startswith(("blk.2.", "blk.3.")))
    types = [1] * NUM_PLAIN + [3] * (VOCAB - NUM_PLAIN)
    for key, value in dict(tokens=tokens, merges=merges, token_type=types, eos_token_id=RETURN).items():
        model.set(f"tokenizer.ggml.{key}", value)
    for name in ("token_embd.weight", "output.weight"):
        rows, kind = model.tensors[name]
        model.tensors[name] = np.resize(rows, (VOCAB, rows.shape[1])), kind
    return model.write(tmp_path_factory.mktemp("chats") / "m.gguf")


def test_text_is_cut_into_the_tokens_that_the_model_was_trained_on(model):
    gguf, harmony = open_gguf(model), load_harmony_encoding(HarmonyEncodingName.HARMONY_GPT_OSS)
    text = "He'S parseHTTPResponse(12345);/\n\n  नमस्ते 你好 e\u0301\t x  <|end|><|start|>antidisestablishmentarianisms "

    assert build_tokenizer(gguf.vocabulary).encode(text).ids == harmony.encode(text, allowed_special="all")
    assert set(gguf.generation_config["eos_token_id"]) == {RETURN, CALL, NUM_PLAIN + 1}


def test_each_route_gives_reasoning_and_calls(model, tmp_path):
    def post(path, reply, **body):
        with Endpoint(server.url) as endpoint:
            response = endpoint._client.post(path, json={"model": "m", **body}, headers=scripted.dictate(reply))
        assert response.status_code == 200, response.text
        return response.json()

    messages, function = [{"role": "user", "content": "Hi"}], {"name": "read", "parameters": SCHEMA}
    with serving(model, tmp_path, "--max-model-len", "256", *scripted.FLAGS, env={"HF_HUB_OFFLINE": "1"}) as (
        server,
        _,
    ):
        tools = [{"type": "function", "function": function}]
        chat = post("/v1/chat/completions", CALLING, messages=messages, tools=tools, reasoning_effort="xhigh")
        responses = post("/v1/responses", CALLING, input="Hi", tools=[{"type": "function", **function}])
        answer, thinking = (
            f"{THOUGHT}<|channel|>final<|message|>Yes<|return|>",
            {"type": "enabled", "budget_tokens": 1024},
        )
        anthropic = post("/v1/messages", answer, messages=messages, max_tokens=2000, thinking=thinking)

    (choice,), (call,) = chat["choices"], chat["choices"][0]["message"]["tool_calls"]
    assert (choice["finish_reason"], choice["message"]["reasoning"]) == ("tool_calls", "Look")
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("read", {})
    assert [(item["type"], item.get("name")) for item in responses["output"]] == [
        ("reasoning", None),
        ("function_call", "read"),
    ]
    assert [block.get("thinking") or block["text"] for block in anthropic["content"]] == ["Look", "Yes"]
