"""OpenAI's Responses."""

import json
import time
import uuid

from starlette.responses import JSONResponse, Response

from strata_vllm.api.dialects.dialect import Dialect, Limits, event, with_grammar, without_media
from strata_vllm.api.errors import Json, Overflow, openai_error

_LOGPROBS = "message.output_text.logprobs"
# What tools that OpenAI hosts left in a conversation that began there.
_HOSTED_ITEMS = ("web_search_call", "file_search_call", "code_interpreter_call", "mcp_call", "mcp_list_tools")


class Responses(Dialect):
    KEEP_ALIVE = event({"type": "keepalive"})  # Codex's timer counts events, not comments

    def __init__(self, limits: Limits) -> None:
        super().__init__(limits)
        self._request: Json = {}

    def map_request(self, body: Json) -> Json:
        body = self._request = {field: value for field, value in body.items() if value is not None}
        self.fit_to_limits(body, "max_output_tokens")
        body.pop("service_tier", None)
        if "include" in body:  # vLLM has nothing to give for the others, and refuses those that it has not heard of
            body["include"] = [name for name in body["include"] if name == _LOGPROBS]
        _describe_grammars(body.get("tools", ()))
        match body.get("tool_choice"):
            case {"type": "allowed_tools", "mode": mode, "tools": allowed}:
                keys = {(tool["type"], tool.get("name")) for tool in allowed}
                tools = [tool for tool in body["tools"] if (tool["type"], tool.get("name")) in keys]
                body.update(tool_choice=mode, tools=tools)
        if isinstance(items := body["input"], list):
            is_question = len(items) < 2 or "output" not in items[-2]
            body["input"] = [_map_item(item, keeps_media=item is items[-1] and is_question) for item in items]
        return body

    def overflow_error(self, overflow: Overflow) -> Response:
        message = (
            f"Your input exceeds the context window of this model: it has {overflow.prompt_tokens} tokens, and the "
            f"maximum context length is {overflow.context} tokens. Please shorten it."
        )
        error = openai_error("context_length_exceeded", message, "input")
        if not self._request.get("stream"):
            return JSONResponse(error, 400)
        # Codex takes it for an overflow only inside a stream, where OpenAI puts it.
        response = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self._request.get("model", ""),
            "output": [],
        }
        failure = {"status": "failed", "error": {"code": "context_length_exceeded", "message": message}}
        events = (
            {"type": "response.created", "response": response | {"status": "in_progress"}},
            {"type": "error", **error},
            {"type": "response.failed", "response": response | failure},
        )
        stream = b"".join(event(each | {"sequence_number": index}) for index, each in enumerate(events))
        return Response(stream, media_type="text/event-stream")


def _describe_grammars(tools: list[Json]) -> None:
    for tool in tools:
        if tool.get("type") == "namespace":
            _describe_grammars(tool["tools"])
        elif tool.get("type") == "custom" and (tool.get("format") or {}).get("type") == "grammar":
            tool["description"] = with_grammar(tool.get("description"), tool.pop("format"))


def _map_item(item: Json, keeps_media: bool) -> Json:
    kind = item.get("type", "message")
    if kind in _HOSTED_ITEMS:
        return {"role": "assistant", "content": json.dumps(item, ensure_ascii=False)}
    if kind in ("additional_tools", "tool_search_output"):
        _describe_grammars(item["tools"])
    elif kind == "reasoning":
        item.pop("encrypted_content", None)  # only the server that wrote it can read it
    elif kind in ("function_call_output", "custom_tool_call_output"):
        item["output"] = without_media(item["output"], "input_text")
    elif kind == "message" and item.get("role") == "assistant" and isinstance(item["content"], list):
        text = "".join(part.get("text") or part.get("refusal") or "" for part in item["content"])
        item["content"] = [{"type": "output_text", "text": text}]  # vLLM reads only the first part
    elif kind == "message" and "content" in item and not keeps_media:
        item["content"] = without_media(item["content"], "input_text")
    return item
