"""Anthropic's Messages."""

import json
from typing import Any

from starlette.responses import JSONResponse, Response
from vllm.entrypoints.anthropic.protocol import translate_error_type

from strata_vllm.api.dialects.dialect import Dialect, error_message, event, without_media
from strata_vllm.api.errors import Json, Overflow, anthropic_error


def _schema(required: str, **properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": required.split()}


_TEXT, _NUMBER = {"type": "string"}, {"type": "integer"}
# Tools that the client runs, but whose schemas Anthropic's models know by heart. Their types end in a date.
_KNOWN_TOOLS = {
    "bash": {
        "description": "Run a command in a shell that lasts between calls, or restart that shell.",
        "input_schema": _schema("", command=_TEXT, restart={"type": "boolean"}),
    },
    "text_editor": {
        "description": "View a file or folder, create a file, replace a unique string, or insert after a line.",
        "input_schema": _schema(
            "command path",
            command=_TEXT | {"enum": ["view", "create", "str_replace", "insert"]},
            path=_TEXT,
            view_range={"type": "array", "items": _NUMBER},
            file_text=_TEXT,
            old_str=_TEXT,
            new_str=_TEXT,
            insert_line=_NUMBER,
            insert_text=_TEXT,
        ),
    },
}


class Messages(Dialect):
    KEEP_ALIVE = event({"type": "ping"})

    def map_request(self, body: Json) -> Json:
        self.fit_to_limits(body, "max_tokens")
        if body.get("max_tokens") == 0:  # it asks to fill the cache
            body["max_tokens"] = 1
        self._map_thinking(body)
        if body.get("tools"):
            body["tools"] = _map_tools(body["tools"], (body.get("tool_choice") or {}).get("name"))
        for message in (messages := body["messages"]):
            if isinstance(message["content"], list):
                blocks = [_map_block(block, self.limits.sees) for block in message["content"]]
                is_question = message is messages[-1] and all(block["type"] != "tool_result" for block in blocks)
                sees = self.limits.sees and message["role"] == "user"
                message["content"] = blocks if is_question else without_media(blocks, sees=sees)
        return body

    def _map_thinking(self, body: Json) -> None:
        match body.get("thinking"):
            case {"type": "enabled", "budget_tokens": int(budget)}:
                if self.limits.reasons:
                    body["chat_template_kwargs"] = {"enable_thinking": True} | (body.get("chat_template_kwargs") or {})
                if not self.limits.reasons or budget >= body.get("max_tokens", 0):  # then it bounds nothing
                    body["thinking"] = {"type": "adaptive"}

    def overflow_error(self, overflow: Overflow) -> Response:
        message = f"prompt is too long: {overflow.prompt_tokens} tokens > {overflow.context - 1} maximum"
        return JSONResponse(anthropic_error("invalid_request_error", message), 400)

    def map_reply(self, status: int, body: bytes) -> Response | None:
        if status < 400:
            return None
        # vLLM words what it refuses before the route as OpenAI would.
        error = anthropic_error(translate_error_type(status), error_message(body))
        return super().map_reply(status, body) or JSONResponse(error, status)


def _map_tools(tools: list[Json], forced: str | None) -> list[Json]:
    """Tools that Anthropic hosts, such as its web search, are not offered to the model.

    If the request is for such a tool, they stay, and vLLM refuses it by name: the model would make the results up.
    """
    offered = []
    for tool in tools:
        kind = tool.get("type") or "custom"
        if kind == "custom":
            offered.append(tool)
        elif known := _KNOWN_TOOLS.get(kind.rpartition("_")[0]):
            offered.append({"name": tool["name"], **known})
        elif forced and tool.get("name") == forced:
            return tools
    return offered or tools


def _map_block(block: Json, sees: bool) -> Json:
    match block:
        case {"type": "tool_result", "content": list(content)}:
            return block | {"content": without_media([_map_block(each, sees) for each in content], sees=sees)}
        case {"type": "document", "source": {"type": "text", "data": text} | {"type": "content", "content": text}}:
            return _text(block.get("title"), block.get("context"), text)
        case {"type": "search_result"}:
            return _text(block["title"], block["source"], block["content"])
        case {"type": "compaction"}:
            return _text(block["content"])
        case {"type": str(kind)} if kind.endswith(("_tool_use", "_tool_result")):  # of a hosted tool
            return _text(json.dumps(block, ensure_ascii=False))
    return block


def _text(*pieces: Any) -> Json:
    lines = []
    for piece in filter(None, pieces):
        lines += [piece] if isinstance(piece, str) else [part["text"] for part in without_media(piece)]
    return {"type": "text", "text": "\n".join(lines)}
