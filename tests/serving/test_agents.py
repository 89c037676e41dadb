"""Coding agents' requests: as Codex, opencode and Cline were seen to, and as Claude Code's docs say."""

import ipaddress
import json
import os
import socket
import subprocess
from contextlib import contextmanager, suppress

import anthropic
import httpx
import openai
import psutil
import pytest
import torch

from benchmarks.clients.common import PIXEL
from benchmarks.harness.server import Server, importing_checkout, vllm_command
from tests.support import scripted
from tests.support.scripted import dictate
from tests.support.tiny_models import tiny_model

pytestmark = pytest.mark.xdist_group("agents")

KEY, CONTEXT = "example", 2048
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
SCHEMA = {"type": "object", "properties": {"n": {"type": "string"}}}
LS = {"name": "ls", "parameters": SCHEMA}
# Valid JSON Schema, of which xgrammar can make no grammar.
ODD = {
    "name": "odd",
    "strict": True,
    "parameters": SCHEMA | {"properties": {"a": {"type": "string", "pattern": r"(?<=a)\1"}}},
}
CHAT_LS = {"type": "function", "function": LS}
CHAT_CALL = {"id": "a", "type": "function", "function": {"name": "ls", "arguments": "{}"}}
CLAUDE_LS = {"name": "ls", "input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}}
GRAMMAR = {"syntax": "lark", "definition": 'start: "edit"'}
IMAGE = f"data:image/png;base64,{PIXEL}"
REPLY = f"Hm\n</think>\n\n{scripted.call('ls', n='07')}"


def said(roles):
    return [{"role": role, "content": f"Words {index}."} for index, role in enumerate(roles.split())]


@contextmanager
def serving_without_host(model, folder, *flags):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    common = f"--port {port} --api-key {KEY} --max-model-len {CONTEXT}".split()
    command = vllm_command(model, *common, "--strata-state-dir", folder, *flags)
    env = os.environ | importing_checkout()
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=env, start_new_session=True)
    try:
        server = Server(f"http://127.0.0.1:{port}", process, folder / "log")
        server.wait_until_healthy()
        yield server
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, 9)
        process.wait()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    model = scripted.write_model(folder / "m.gguf")
    with serving_without_host(model, folder, "--enable-prompt-tokens-details", *scripted.FLAGS) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with httpx.Client(base_url=server.url, headers={"x-api-key": KEY}, timeout=600, trust_env=False) as client:
        yield client


@pytest.fixture(scope="module")
def gpt(server):
    return openai.OpenAI(
        base_url=f"{server.url}/v1", api_key=KEY, http_client=openai.DefaultHttpxClient(trust_env=False)
    )


@pytest.fixture(scope="module")
def claude(server):
    return anthropic.Anthropic(
        base_url=server.url, api_key=KEY, http_client=anthropic.DefaultHttpxClient(trust_env=False)
    )


def post(client, route, body, **options):
    question = (
        {"input": "Go.", "max_output_tokens": 1} if route == RESPONSES else {"messages": said("user"), "max_tokens": 1}
    )
    return client.post(route, json={"model": "a-hosted-model", "temperature": 0} | question | body, **options)


def test_every_socket_is_on_loopback(server):
    first = psutil.Process(server.process.pid)
    sockets = [each for process in (first, *first.children(recursive=True)) for each in process.net_connections("inet")]
    addresses = [ipaddress.ip_address(each.laddr.ip) for each in sockets]
    assert len(addresses) > 1 and all((getattr(each, "ipv4_mapped", None) or each).is_loopback for each in addresses)


@pytest.mark.slow
def test_stages_and_further_api_servers_are_no_different(tmp_path):
    flags = ["--api-server-count", "2", "--strata-split", "2", "--chat-template", scripted.STRICT_TEMPLATE]
    flags += ["--strata-gpus", "0:5GiB,0:6GiB", "--strata-helpers", "none"] if torch.cuda.is_available() else []
    with (
        serving_without_host(tiny_model("qwen3moe").gguf, tmp_path, *flags) as server,
        httpx.Client(base_url=server.url, timeout=600, trust_env=False) as client,
    ):
        assert client.post("/invocations").status_code == 401
        post(client, *SHAPES["messages: Claude Code"], headers={"x-api-key": KEY}).raise_for_status()
        test_every_socket_is_on_loopback(server)


def test_only_health_and_metrics_answer_without_the_key(client, server):
    routes = client.get("/openapi.json").json()["paths"]
    asked = [(method, path) for path in routes for method in routes[path]] + [("get", "/docs"), ("options", CHAT)]
    with httpx.Client(base_url=server.url, trust_env=False, headers={"x-api-key": "wrong"}) as stranger:
        answered = {
            path for method, path in [*asked, ("get", "/metrics")] if stranger.request(method, path).status_code != 401
        }
        assert stranger.post(MESSAGES).json()["error"]["type"] == "authentication_error"
    assert "/invocations" in routes and answered == {"/health", "/metrics"}
    assert client.get("/version", headers={"authorization": "Bearer placeholder"}).is_success


def tool_use(result):
    return [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "ls", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": result}]},
    ]


def item(role, *texts):
    kind = "output_text" if role == "assistant" else "input_text"
    return {"type": "message", "role": role, "content": [{"type": kind, "text": text} for text in texts]}


SHAPES = {
    "chat: instructions anywhere": (CHAT, {"messages": said("system developer user assistant system user developer")}),
    "chat: no user": (CHAT, {"messages": said("system assistant")}),
    "chat: efforts": (CHAT, {"reasoning_effort": "minimal"}),
    "chat: a strict tool": (CHAT, {"tools": [{"type": "function", "function": ODD}], "tool_choice": "required"}),
    "chat: allowed tools": (CHAT, {
        "tools": [CHAT_LS],
        "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [CHAT_LS]}},
    }),
    "chat: a tool's image": (CHAT, {"messages": [
        {"role": "assistant", "content": None, "tool_calls": [CHAT_CALL]},
        {"role": "tool", "tool_call_id": "a", "content": "Read."},
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": IMAGE}}]},
    ]}),
    "responses: Codex": (RESPONSES, {
        "input": [
            item("developer", "Base."), item("developer", "Skills.", "Sandbox."),
            item("user", "Folder."), item("user", "Go."),
            {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "gAAA"},
            {"type": "web_search_call", "status": "completed", "action": {"type": "search", "query": "a"}},
            {"type": "custom_tool_call", "call_id": "a", "name": "patch", "input": "edit"},
            {"type": "custom_tool_call_output", "call_id": "a", "output": "Done."},
            {"type": "function_call", "call_id": "b", "namespace": "files", "name": "ls", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "b", "output": [{"type": "input_image", "image_url": IMAGE}]},
            item("developer", "The sandbox has changed."),
        ],
        "tools": [
            {"type": "custom", "name": "patch", "format": {"type": "grammar", **GRAMMAR}},
            {"type": "namespace", "name": "files", "description": "Files.", "tools": [{"type": "function", **LS}]},
            {"type": "function", **ODD},
            {"type": "web_search", "external_web_access": False},
        ],
        "parallel_tool_calls": False, "reasoning": {"effort": "high", "summary": "auto"}, "store": False,
        "include": ["reasoning.encrypted_content", "web_search_call.action.sources"], "service_tier": None,
        "text": {"verbosity": "low"}, "prompt_cache_key": "a", "client_metadata": {"a": "b"},
    }),
    "responses: allowed tools": (RESPONSES, {
        "tools": [{"type": "function", **LS}],
        "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "ls"}]},
    }),
    "messages: Claude Code": (f"{MESSAGES}?beta=true", {
        "system": [{"type": "text", "text": "x-anthropic-billing-header: a"}, {"type": "text", "text": "Edit code."}],
        "messages": [
            *said("user"), *tool_use([{"type": "tool_reference", "tool_name": "ls"}]),
            {"role": "system", "content": [], "output_config": {"effort": "low"}},
            *tool_use([{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PIXEL}}]),
            *said("system"),
        ],
        "tools": [CLAUDE_LS | {"defer_loading": True}, {"type": "advisor_20260301", "name": "advisor"}],
        "thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}, "metadata": {"user_id": "a"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }),
    "messages: a budget above max_tokens": (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 31999}}),
    "messages: no thinking": (MESSAGES, {"thinking": {"type": "disabled"}, "max_tokens": 0}),
    "messages: Anthropic's tools": (MESSAGES, {"tools": [{"type": "bash_20250124", "name": "bash"}]}),
    "messages: a count": (f"{MESSAGES}/count_tokens", {"messages": said("system assistant system")}),
}  # fmt: skip


@pytest.mark.parametrize("name", SHAPES)
def test_a_valid_request_is_answered(client, name):
    reply = post(client, *SHAPES[name])
    assert reply.status_code == 200, reply.text


@pytest.mark.parametrize(
    ("route", "body", "named"),
    [
        (CHAT, {"tools": [{"type": "custom"}]}, "tools"),
        (
            CHAT,
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": IMAGE}}]}]},
            "--strata-mmproj",
        ),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
    ],
)
def test_what_cannot_be_done_is_still_refused(client, route, body, named):
    reply = post(client, route, body)
    assert reply.status_code == 400 and any(word in reply.json()["error"]["message"] for word in named.split("|"))


def test_a_call_on_chat_completions(gpt):
    tools = [CHAT_LS]
    request = dict(model="any", messages=said("user"), tools=tools, max_tokens=128000, extra_headers=dictate(REPLY))
    with gpt.chat.completions.stream(**request) as stream:
        replies = [stream.get_final_completion(), gpt.chat.completions.create(**request)]
    for (choice,) in (reply.choices for reply in replies):
        (call,) = choice.message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("ls", {"n": "07"})
        assert (choice.finish_reason, choice.message.reasoning.strip()) == ("tool_calls", "Hm")
        assert not choice.message.content


def test_a_call_on_responses(gpt):
    tools = [{"type": "function", **LS}]
    request = dict(model="any", input="Go.", tools=tools, max_output_tokens=128000, extra_headers=dictate(REPLY))
    with gpt.responses.stream(**request) as stream:
        replies = [stream.get_final_response(), gpt.responses.create(**request)]
    for thought, call in (reply.output for reply in replies):
        assert (call.name, json.loads(call.arguments)) == ("ls", {"n": "07"})
        assert thought.content[0].text.strip() == "Hm"


def test_a_call_on_messages(claude):
    request = dict(model="any", messages=said("user"), tools=[CLAUDE_LS], max_tokens=8000, extra_headers=dictate(REPLY))
    request["thinking"] = {"type": "enabled", "budget_tokens": 1024}
    with claude.messages.stream(**request) as stream:
        replies = [stream.get_final_message(), claude.messages.create(**request)]
    for reply in replies:
        thought, call = reply.content
        assert (call.name, call.input, reply.stop_reason) == ("ls", {"n": "07"}, "tool_use")
        assert thought.thinking.strip() == "Hm"


def test_a_custom_tool_on_chat_completions(gpt):
    tool = {"type": "custom", "custom": {"name": "patch", "format": {"type": "grammar", "grammar": GRAMMAR}}}
    request = dict(model="any", messages=said("user"), tools=[tool], reasoning_effort="none")
    request["extra_headers"] = dictate(scripted.call("patch", input="edit"))
    (whole,) = gpt.chat.completions.create(**request).choices[0].message.tool_calls
    (streamed,) = list(gpt.chat.completions.create(**request, stream=True))[-1].choices[0].delta.tool_calls
    assert whole.to_dict()["custom"] == streamed.to_dict()["custom"] == {"name": "patch", "input": "edit"}


def test_codexs_custom_tool_keeps_its_namespace(gpt):
    tool = {"type": "custom", "name": "exec", "format": {"type": "grammar", **GRAMMAR}}
    tools = [{"type": "namespace", "name": "f", "description": "Tools.", "tools": [tool]}]
    request = dict(model="any", reasoning={"effort": "none"}, parallel_tool_calls=False)
    request["input"] = [{"type": "additional_tools", "role": "developer", "tools": tools}, item("user", "Go.")]
    request["extra_headers"] = dictate(scripted.call("f__exec", input="edit"))
    *_, done, completed = gpt.responses.create(**request, stream=True)
    for call in (done.item, *completed.response.output, *gpt.responses.create(**request).output):
        assert (call.type, call.namespace, call.name, call.input) == ("custom_tool_call", "f", "exec", "edit")


def test_a_thinking_budget_ends_the_reasoning(client):
    body = {"max_tokens": 5, "thinking_token_budget": 3, "return_token_ids": True}
    assert 380 in post(client, CHAT, body).json()["choices"][0]["token_ids"]  # </think>


def test_a_plain_completion_follows_its_grammar_at_once(client):
    body = {"prompt": "Hi", "temperature": 0, "structured_outputs": {"choice": ["fox"]}}
    assert client.post("/v1/completions", json=body).json()["choices"][0]["text"] == "fox"


def test_a_note_after_each_result_leaves_the_last_turn_in_the_cache(client):
    messages, before = said("user"), 0
    for turn in range(3):
        messages += [*tool_use(f"line {turn} " * 50), {"role": "system", "content": f"{9000 - turn} tokens remain."}]
        usage = post(client, MESSAGES, {"system": "Edit code.", "messages": messages}).json()["usage"]
        assert usage["cache_read_input_tokens"] > before - 128 - 16  # a block, and the opening of the reply
        before = sum(count for name, count in usage.items() if "input" in name)


def test_a_prompt_past_the_context_gets_each_apis_own_error(client, gpt, claude):
    def ask(length):
        return [{"role": "user", "content": "~" * length}]  # a token each

    around = claude.messages.count_tokens(model="any", messages=ask(1)).input_tokens - 1
    for length in (CONTEXT, CONTEXT + 500):
        with pytest.raises(
            anthropic.BadRequestError, match=f"prompt is too long: {length} tokens > {CONTEXT - 1} maximum"
        ):
            claude.messages.create(model="any", messages=ask(length - around), max_tokens=9, stream=True)
    for length in (CONTEXT - around, 100 * CONTEXT):
        for route, body in ((CHAT, {"messages": ask(length), "stream": True}), (RESPONSES, {"input": ask(length)})):
            reply = post(client, route, body)
            assert (reply.status_code, reply.json()["error"]["code"]) == (400, "context_length_exceeded")
    last = post(client, RESPONSES, {"input": ask(CONTEXT), "stream": True}).text.rpartition("data: ")[2]
    assert json.loads(last)["response"]["error"]["code"] == "context_length_exceeded"
    with pytest.raises(openai.APIError, match="exceeds the context window"):
        list(gpt.responses.create(model="any", input=ask(CONTEXT), stream=True))
