"""What the middleware hands to vLLM, and what it does while a stream is silent."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route
from starlette.testclient import TestClient

from strata_vllm.api import gateway
from strata_vllm.api.dialects.dialect import LEFT_OUT

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"


def client_of(route):
    """The model has a context of 100 tokens, and does not reason."""
    app = Starlette(routes=[Route("/{path:path}", route, methods=["POST"])], middleware=[Middleware(gateway.Gateway)])
    model = SimpleNamespace(max_model_len=100, multimodal_config=None)
    app.state.vllm_config = SimpleNamespace(model_config=model, reasoning_config=None)
    return TestClient(app)


def passed_on(route, body):
    seen = []

    async def record(request):
        seen.append(await request.body())
        return JSONResponse({})

    client_of(record).post(route, content=body if isinstance(body, bytes) else json.dumps(body))
    return seen[0] if isinstance(body, bytes) else json.loads(seen[0])


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
@pytest.mark.parametrize(
    "body", [b"", b"\xff{", b"[]", b"[" * 5000, b'{"max_tokens":999,"messages":[1],"input":[1]}'], ids=len
)
def test_a_malformed_body_reaches_vllm_as_it_came(route, body):
    assert passed_on(route, body) == body


def test_limits_are_cut_to_the_model():
    assert passed_on(
        CHAT, {"messages": [], "max_tokens": 7, "max_completion_tokens": 999, "thinking_token_budget": 5}
    ) == {
        "messages": [],
        "max_tokens": 7,
        "max_completion_tokens": 100,
    }
    thinking = {"type": "enabled", "budget_tokens": 9}
    assert passed_on(MESSAGES, {"messages": [], "max_tokens": 50, "thinking": thinking})["thinking"] == {
        "type": "adaptive"
    }


def test_only_the_allowed_tools_are_offered():
    tools = [{"type": "function", "function": {"name": name}} for name in "ab"]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:]}}
    body = passed_on(CHAT, {"messages": [], "tools": tools, "tool_choice": choice})
    assert (body["tools"], body["tool_choice"]) == (tools[1:], "required")

    tools = [{"type": "function", "name": name} for name in "ab"]
    choice = {"type": "allowed_tools", "mode": "auto", "tools": tools[1:]}
    body = passed_on(RESPONSES, {"input": "", "tools": [{"type": "namespace", "tools": tools}], "tool_choice": choice})
    assert body["tools"] == [{"type": "namespace", "tools": tools[1:]}]


def test_no_text_is_lost_and_the_model_is_told_of_what_is():
    document = {"type": "document", "title": "A", "source": {"type": "text", "data": "B"}}
    found = {"type": "search_result", "title": "C", "source": "D", "content": [{"type": "text", "text": "E"}]}
    result = {"type": "tool_result", "content": [document, found, {"type": "document", "source": {"type": "base64"}}]}
    (message,) = passed_on(MESSAGES, {"messages": [{"role": "user", "content": [result]}]})["messages"]
    assert [block["text"] for block in message["content"][0]["content"]] == ["A\nB", "C\nD\nE", LEFT_OUT]

    parts = [{"type": "output_text", "text": text} for text in "AB"]
    (item,) = passed_on(RESPONSES, {"input": [{"role": "assistant", "content": parts}]})["input"]
    assert item["content"] == [{"type": "output_text", "text": "AB"}]


@pytest.mark.parametrize(
    ("route", "sign"), [(CHAT, ": keep-alive"), (RESPONSES, "event: keepalive"), (MESSAGES, "event: ping")]
)
def test_a_silent_stream_is_kept_alive(route, sign, monkeypatch):
    monkeypatch.setattr(gateway, "KEEP_ALIVE_SECONDS", 0)

    async def events():
        for _ in range(9):
            await asyncio.sleep(0)
        yield "data: end\n\n"

    text = client_of(lambda _: StreamingResponse(events(), media_type="text/event-stream")).post(route).text
    assert text.startswith(sign) and "\n\ndata: end\n\n" in text
