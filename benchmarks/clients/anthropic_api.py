"""Checks with the `anthropic` package."""

import json
from typing import Any

import anthropic

from benchmarks.clients import common
from benchmarks.clients.common import Target, expect, expect_error

TOOLS = [{"name": common.TOOL, "description": common.TOOL_PURPOSE, "input_schema": common.TOOL_SCHEMA}]


def _messages(url: str, key: str) -> Any:
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(
        base_url=url, api_key=key, timeout=common.TIMEOUT, max_retries=0, http_client=direct
    ).messages


def _prompt(target: Target, question: str, **options: Any) -> dict[str, Any]:
    system = {} if "tools" in options else {"system": common.SYSTEM}
    return {"model": target.model, "messages": [{"role": "user", "content": question}]} | system | options


def _request(target: Target, question: str, **options: Any) -> dict[str, Any]:
    return {"max_tokens": 48, "extra_body": {"temperature": 0}} | _prompt(target, question, **options)


def _send(target: Target, question: str, **options: Any) -> Any:
    return _messages(target.url, target.key).create(**_request(target, question, **options))


def _stream(target: Target, question: str, **options: Any) -> Any:
    with _messages(target.url, target.key).stream(**_request(target, question, **options)) as stream:
        return stream.get_final_message()


def _expect_paris(reply: Any) -> None:
    expect("Paris" in reply.content[0].text and reply.stop_reason == "end_turn", "Paris, and then the end", reply)


def message(target: Target) -> None:
    reply = _send(target, common.QUESTION)
    _expect_paris(reply)
    counted, usage = _messages(target.url, target.key).count_tokens(**_prompt(target, common.QUESTION)), reply.usage
    used = usage.input_tokens + (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
    expect(counted.input_tokens == used, f"a count of {used} tokens", counted)


def message_stream(target: Target) -> None:
    _expect_paris(_stream(target, common.QUESTION))


def stop_sequence(target: Target) -> None:
    reply = _send(target, common.COUNTING, stop_sequences=[", 3"])
    expect(reply.content[0].text.endswith("1, 2") and reply.stop_sequence == ", 3", "a count up to 2", reply)


def json_schema(target: Target) -> None:
    wanted = {"format": {"type": "json_schema", "schema": common.PLACE}}
    text = _send(target, common.QUESTION, output_config=wanted).content[0].text
    expect(json.loads(text) == {"city": "Paris"}, "Paris as the city", text)


def _expect_use(reply: Any) -> None:
    uses = [(block.name, block.input) for block in reply.content if block.type == "tool_use"]
    expect(uses == [(common.TOOL, {"city": "Boston"})] and reply.stop_reason == "tool_use", "one use for Boston", reply)


def tool_use(target: Target) -> None:
    _expect_use(_send(target, common.TOOL_QUESTION, tools=TOOLS))


def tool_use_stream(target: Target) -> None:
    _expect_use(_stream(target, common.TOOL_QUESTION, tools=TOOLS))


def cancellation(target: Target) -> None:
    before, endless = target.generated_tokens(), {"min_tokens": common.ENDLESS, "temperature": 0}
    with _send(target, common.COUNTING, max_tokens=common.ENDLESS, stream=True, extra_body=endless) as stream:
        next(event for event in stream if event.type == "content_block_delta")
    target.expect_cancelled(before)


def wrong_key_is_refused(target: Target) -> None:
    stranger = _messages(target.url, f"not-{target.key}")
    expect_error(anthropic.AuthenticationError, lambda: stranger.create(**_request(target, common.QUESTION)))


CHECKS = (
    message, message_stream, stop_sequence, json_schema, tool_use, tool_use_stream, cancellation, wrong_key_is_refused
)  # fmt: skip
