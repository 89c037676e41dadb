"""gpt-oss's replies, which vLLM reads with a parser unlike its others."""

import json
from types import SimpleNamespace

import pytest
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.parser.harmony_utils import get_encoding
from vllm.parser import ParserManager

from strata_vllm.api import parsers
from strata_vllm.api.serving import patch_routes
from strata_vllm.models.gpt_oss import FAMILY
from tests.support import llama_cpp

THOUGHT = "<|channel|>analysis<|message|>Look first.<|end|><|start|>assistant"
CALL = '<|channel|>commentary to=functions.read <|constrain|>json<|message|>{"path": "a.txt"}<|call|>'
TOOL = {"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}


def stream(tokens):
    patch_routes()
    encoding, template = get_encoding(), (llama_cpp.source() / "models/templates/openai-gpt-oss-120b.jinja").read_text()
    tokenizer = SimpleNamespace(eos_token_id=200002, decode=encoding.decode, get_vocab=dict)
    kind = ParserManager.get_parser(
        tool_parser_name=parsers.tool_parser(template, FAMILY.parsers),
        reasoning_parser_name=parsers.reasoning_parser(template, FAMILY.parsers),
        enable_auto_tools=True,
        is_harmony=True,
    )
    parser, request = kind(tokenizer), ChatCompletionRequest(messages=[], tools=[TOOL])
    steps = (
        parser.parse_delta(encoding.decode([token]), [token], request, finished=at == len(tokens))
        for at, token in enumerate(tokens, start=1)
    )
    deltas = [delta for delta in steps if delta]
    calls = [(call.function.name, json.loads(call.function.arguments)) for each in deltas for call in each.tool_calls]
    return "".join(each.reasoning or "" for each in deltas), "".join(each.content or "" for each in deltas), calls


@pytest.mark.parametrize(
    ("reply", "cut", "content", "calls"),
    [
        (CALL, None, "", [("read", {"path": "a.txt"})]),
        (CALL, -3, "", []),
        ("<|channel|>final<|message|>It is empty.<|return|>", None, "It is empty.", []),
    ],
    ids=["a call comes whole", "a call that was cut short is left out", "an answer comes once"],
)
def test_a_streamed_reply(reply, cut, content, calls):
    tokens = get_encoding().encode(THOUGHT + reply, allowed_special="all")

    assert stream(tokens[:cut]) == ("Look first.", content, calls)
