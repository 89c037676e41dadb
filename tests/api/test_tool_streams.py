"""However a reply is cut into pieces, and wherever it ends, its streamed calls are those of the whole reply."""

import json
import random

import pytest
from transformers import AutoTokenizer
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser import ParserManager
from vllm.parser.abstract_parser import DelegatingParser

from strata_vllm.api.serving import patch_parsers
from tests.support.scripted import call
from tests.support.tiny_models import tiny_model

TYPES = {"name": "string", "count": "integer", "lines": "array", "force": "boolean"}
SCHEMA = {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}}
REQUEST = ChatCompletionRequest(messages=[], tools=[{"function": {"name": "edit", "parameters": SCHEMA}}])
VALUES = [
    "a",
    "",
    " 1 ",
    "007",
    "True",
    "null",
    '["a"]',
    'x\n"y"\\\n',
    "<tool_call>",
    "</tool_call>",
    "<function=f>",
    3,
]


def as_json(draw, arguments):
    return json.dumps(dict(draw.sample([("name", "edit"), ("arguments", arguments)], 2)), indent=draw.choice([None, 1]))


FORMATS = {
    "qwen3_coder": lambda draw, calls: "\n".join(call("edit", **each) for each in calls),
    "hermes": lambda draw, calls: "\n".join(f"<tool_call>\n{as_json(draw, each)}\n</tool_call>" for each in calls),
    "granite": lambda draw, calls: f"<tool_call>[{', '.join(as_json(draw, each) for each in calls)}]",
}


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = AutoTokenizer.from_pretrained(tiny_model("qwen3moe").folder)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    return tokenizer


def stream(parser, tokenizer, tokens, draw):
    content, calls = "", {}
    while tokens:
        size = draw.choice([1, 1, 2, 4])  # drafts bring several tokens at a step
        piece, tokens = tokens[:size], tokens[size:]
        delta = parser.parse_delta(tokenizer.decode(piece), piece, REQUEST, prompt_token_ids=[0], finished=not tokens)
        content += (delta and delta.content) or ""
        for each in delta.tool_calls if delta else ():
            name, arguments = calls.get(each.index, ("", ""))
            calls[each.index] = name + (each.function.name or ""), arguments + (each.function.arguments or "")
    return content.strip(), list(calls.values())


def differences(name, tokenizer, num_replies):
    reasons, draw = name != "granite", random.Random(0)
    make = ParserManager.get_parser(name, "qwen3" if reasons else None, enable_auto_tools=True)
    for _ in range(num_replies):
        calls = [{key: draw.choice(VALUES) for key in draw.sample(list(TYPES), 2)} for _ in range(draw.randint(1, 2))]
        text = "Hm.</think>\n\n" * reasons + draw.choice(["", "I will edit.\n\n"]) + FORMATS[name](draw, calls)
        tokens = tokenizer.encode(text)
        tokens = tokens[: draw.choice([None, None, draw.randint(1, len(tokens))])]

        _, content, whole = make(tokenizer, REQUEST.tools).parse(tokenizer.decode(tokens), REQUEST, True, tokens)
        expected = (content or "").strip(), [(each.name, each.arguments) for each in whole or ()]
        if (streamed := stream(make(tokenizer, REQUEST.tools), tokenizer, tokens, draw)) != expected:
            yield tokenizer.decode(tokens), streamed, expected


@pytest.fixture(autouse=True)
def patches(monkeypatch):
    for name in ("parse", "parse_delta", "_apply_structural_tag"):
        monkeypatch.setattr(DelegatingParser, name, getattr(DelegatingParser, name))  # to undo them
    patch_parsers()


@pytest.mark.parametrize("name", FORMATS)
def test_streamed_calls_equal_unstreamed_ones(name, tokenizer):
    assert list(differences(name, tokenizer, 100)) == []


@pytest.mark.parametrize("name", FORMATS)
def test_no_call_is_given_with_only_some_of_its_arguments(name, tokenizer):
    arguments, make = {"name": "build", "count": 12}, ParserManager.get_parser(name, enable_auto_tools=True)
    tokens = tokenizer.encode(FORMATS[name](random.Random(0), [arguments] * 2))
    for length in range(1, len(tokens) + 1):
        calls = make(tokenizer, REQUEST.tools).parse(tokenizer.decode(tokens[:length]), REQUEST, True, tokens[:length])[
            2
        ]
        assert all(json.loads(each.arguments) == arguments for each in calls or ()), tokenizer.decode(tokens[:length])
    assert len(calls) == 2
