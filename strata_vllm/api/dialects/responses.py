"""OpenAI's Responses."""

import json
import time
import uuid

from starlette.responses import JSONResponse, Response
from vllm.tool_parsers.utils import flat_namespace_tool_name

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
        self._lifted: dict[str, Json] = {}  # custom tools taken out of namespaces, by the name that the model sees

    def map_request(self, body: Json) -> Json:
        body = self._request = {field: value for field, value in body.items() if value is not None}
        self.fit_to_limits(body, "max_output_tokens")
        body.pop("service_tier", None)
        if "include" in body:  # vLLM has nothing to give for the others, and refuses those that it has not heard of
            body["include"] = [name for name in body["include"] if name == _LOGPROBS]
        match body.get("tool_choice"):
            case {"type": "allowed_tools", "mode": mode, "tools": allowed}:
                body.update(tool_choice=mode, tools=_only(body["tools"], {tool.get("name") for tool in allowed}))
        body["tools"] = self._map_tools(body.get("tools", ()))
        if isinstance(items := body["input"], list):
            is_question = len(items) < 2 or "output" not in items[-2]
            body["input"] = [self._map_item(item, keeps_media=item is items[-1] and is_question) for item in items]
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

    def map_reply(self, status: int, body: bytes) -> Response | None:
        if status != 200 or not self._lifted:
            return super().map_reply(status, body)
        reply = json.loads(body)
        self._restore_namespaces(reply["output"])
        return JSONResponse(reply)

    def map_events(self, events: bytes) -> bytes:
        if not self._lifted or b'"custom_tool_call"' not in events:
            return events
        data = json.loads(events.partition(b"data: ")[2])
        self._restore_namespaces([data["item"]] if "item" in data else data.get("response", {}).get("output", ()))
        return event(data)

    def _restore_namespaces(self, items: list[Json]) -> None:
        for item in items:
            if item["type"] == "custom_tool_call":
                item.update(self._lifted.get(item["name"], {}))

    def _map_tools(self, tools: list[Json]) -> list[Json]:
        """vLLM drops a custom tool that is in a namespace, as is the one with which Codex runs commands."""
        mapped = []
        for tool in tools:
            if tool.get("type") != "namespace":
                mapped.append(_describe_grammar(tool))
                continue
            for custom in (each for each in tool["tools"] if each.get("type") == "custom"):
                name = flat_namespace_tool_name(tool["name"], custom["name"])
                self._lifted[name] = {"namespace": tool["name"], "name": custom["name"]}
                mapped.append(_describe_grammar(custom | {"name": name}))
            if others := [each for each in tool["tools"] if each.get("type") != "custom"]:
                mapped.append(tool | {"tools": others})
        return mapped

    def _map_item(self, item: Json, keeps_media: bool) -> Json:
        kind = item.get("type", "message")
        if kind in _HOSTED_ITEMS:
            return {"role": "assistant", "content": json.dumps(item, ensure_ascii=False)}
        if kind in ("additional_tools", "tool_search_output"):
            item["tools"] = self._map_tools(item["tools"])
        elif kind == "custom_tool_call" and item.get("namespace"):
            item["name"] = flat_namespace_tool_name(item.pop("namespace"), item["name"])
        elif kind == "reasoning":
            item.pop("encrypted_content", None)  # only the server that wrote it can read it
        elif kind in ("function_call_output", "custom_tool_call_output"):
            item["output"] = without_media(item["output"], "input_text", self.limits.sees)
            for part in item["output"] if isinstance(item["output"], list) else ():
                if part.get("type") == "input_image":
                    part["detail"] = part.get("detail") or "auto"  # vLLM requires it here
        elif kind == "message" and item.get("role") == "assistant" and isinstance(item["content"], list):
            text = "".join(part.get("text") or part.get("refusal") or "" for part in item["content"])
            item["content"] = [{"type": "output_text", "text": text}]  # vLLM reads only the first part
        elif kind == "message" and "content" in item and not keeps_media:
            sees = self.limits.sees and item.get("role") == "user"
            item["content"] = without_media(item["content"], "input_text", sees)
        return item


def _only(tools: list[Json], names: set[str]) -> list[Json]:
    kept = []
    for tool in tools:
        if tool.get("name") in names:
            kept.append(tool)
        elif members := _only(tool.get("tools", ()), names):  # of a namespace
            kept.append(tool | {"tools": members})
    return kept


def _describe_grammar(tool: Json) -> Json:
    if tool.get("type") == "custom" and (tool.get("format") or {}).get("type") == "grammar":
        tool["description"] = with_grammar(tool.get("description"), tool.pop("format"))
    return tool
