"""Checks with the `openai` package."""

import json
import math
from typing import Any

import openai

from benchmarks.clients import common
from benchmarks.clients.common import Target, expect, expect_error

TOOLS = [
    {
        "type": "function",
        "function": {"name": common.TOOL, "description": common.TOOL_PURPOSE, "parameters": common.TOOL_SCHEMA},
    }
]
OPENING = "The capital of France is"


def connect(url: str, key: str) -> openai.OpenAI:
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, timeout=common.TIMEOUT, max_retries=0, http_client=direct)


def _request(target: Target, question: Any, **options: Any) -> dict[str, Any]:
    """A system message would replace the one in which granite's template explains tools."""
    system = [] if "tools" in options else [{"role": "system", "content": common.SYSTEM}]
    messages = [*system, {"role": "user", "content": question}]
    return {"model": target.model, "messages": messages, "temperature": 0, "max_tokens": 48} | options


def _chat(target: Target, question: Any, **options: Any) -> Any:
    return connect(target.url, target.key).chat.completions.create(**_request(target, question, **options))


def _complete(target: Target, **options: Any) -> Any:
    request: dict[str, Any] = {"model": target.model, "prompt": OPENING, "temperature": 0, "max_tokens": 4} | options
    return connect(target.url, target.key).completions.create(**request)


def chat(target: Target) -> None:
    (choice,) = _chat(target, common.QUESTION).choices
    expect("Paris" in choice.message.content and choice.finish_reason == "stop", "Paris, and then the end", choice)


def chat_stream(target: Target) -> None:
    *chunks, last = _chat(target, common.QUESTION, stream=True, stream_options={"include_usage": True})
    pieces = [chunk.choices[0].delta.content for chunk in chunks if chunk.choices[0].delta.content]
    expect("Paris" in "".join(pieces) and chunks[-1].choices[0].finish_reason == "stop", "Paris and the end", pieces)
    expect(last.usage.completion_tokens > len(pieces), "a count of the pieces and the end token", last.usage)


def completion(target: Target) -> None:
    (whole,) = _complete(target).choices
    expect("Paris" in whole.text and whole.finish_reason == "length", "four tokens with Paris", whole)
    streamed = "".join(chunk.choices[0].text for chunk in _complete(target, stream=True))
    expect(streamed == whole.text, f"a stream of {whole.text!r}", streamed)


def logprobs(target: Target) -> None:
    (choice,) = _chat(target, common.QUESTION, max_tokens=2, logprobs=True, top_logprobs=3).choices
    steps = choice.logprobs.content
    expect("".join(step.token for step in steps) == choice.message.content, "the reply's tokens", steps)
    for step in steps:
        values = [each.logprob for each in step.top_logprobs]
        expect(len(values) == 3 and step.logprob == max(values), "the likeliest of three", step)
        expect(0 < sum(map(math.exp, values)) < 1.001, "probabilities", values)
    echoed = _complete(target, max_tokens=1, logprobs=1, echo=True).choices[0].logprobs
    first, *rest = echoed.token_logprobs
    is_scored = first is None and all(value <= 0 for value in rest)
    expect("".join(echoed.tokens).startswith(OPENING) and is_scored, "the prompt's logprobs", echoed)


def stop_string(target: Target) -> None:
    (choice,) = _chat(target, common.COUNTING, stop=[", 3"]).choices
    expect(choice.message.content.endswith("1, 2") and choice.finish_reason == "stop", "a count up to 2", choice)


def seeded_sampling(target: Target) -> None:
    options = {"prompt": "Once upon a", "temperature": 1.5, "top_p": 0.95, "presence_penalty": 0.5, "seed": 7}
    first, second = (_complete(target, **options).choices[0].text for _ in range(2))
    expect(first and first == second, f"{first!r} again", second)


def json_schema(target: Target) -> None:
    wanted = {"type": "json_schema", "json_schema": {"name": "place", "schema": common.PLACE}}
    text = _chat(target, common.QUESTION, response_format=wanted).choices[0].message.content
    expect(json.loads(text) == {"city": "Paris"}, "Paris as the city", text)


def _expect_call(choice: Any) -> None:
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]
    expect(calls == [(common.TOOL, {"city": "Boston"})], "one call for Boston", choice)


def tool_call(target: Target) -> None:
    (choice,) = _chat(target, common.TOOL_QUESTION, tools=TOOLS).choices
    _expect_call(choice)
    expect(choice.finish_reason == "tool_calls", "tool_calls", choice.finish_reason)

    request = _request(target, common.TOOL_QUESTION, tools=TOOLS, max_tokens=24)
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "Snow in Boston"}
    request["messages"] += [choice.message, result]
    answer = connect(target.url, target.key).chat.completions.create(**request).choices[0].message
    expect("snow" in (answer.content or "").lower(), "an answer from the tool's result", answer)


def tool_call_stream(target: Target) -> None:
    request = _request(target, common.TOOL_QUESTION, tools=TOOLS)
    with connect(target.url, target.key).chat.completions.stream(**request) as stream:
        _expect_call(stream.get_final_completion().choices[0])


def named_tool(target: Target) -> None:
    named = {"type": "function", "function": {"name": common.TOOL}}
    _expect_call(_chat(target, common.TOOL_QUESTION, tools=TOOLS, tool_choice=named).choices[0])


def responses(target: Target) -> None:
    response = connect(target.url, target.key).responses.create(
        model=target.model, instructions=common.SYSTEM, input=common.QUESTION, temperature=0, max_output_tokens=48
    )
    expect("Paris" in response.output_text, "Paris", response.output)


def cancellation(target: Target) -> None:
    before = target.generated_tokens()
    with _complete(target, max_tokens=common.ENDLESS, stream=True, extra_body={"ignore_eos": True}) as stream:
        next(stream)
    target.expect_cancelled(before)


def image_is_refused(target: Target) -> None:
    image = [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{common.PIXEL}"}}]
    expect_error(openai.BadRequestError, lambda: _chat(target, image))


def wrong_key_is_refused(target: Target) -> None:
    expect_error(openai.AuthenticationError, connect(target.url, f"not-{target.key}").models.list)


CHECKS = (
    chat, chat_stream, completion, logprobs, stop_string, seeded_sampling, json_schema, tool_call, tool_call_stream,
    named_tool, responses, cancellation, image_is_refused, wrong_key_is_refused,
)  # fmt: skip
