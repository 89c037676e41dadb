"""OpenAI's Chat Completions."""

import json

from starlette.responses import JSONResponse, Response
from vllm.entrypoints.openai.responses.utils import decode_custom_tool_input, encode_custom_tool_input
from vllm.tool_parsers.utils import custom_tool_parameters

from strata_vllm.api.dialects.dialect import Dialect, Limits, with_grammar, without_media
from strata_vllm.api.errors import Json, Overflow, openai_error


class Chat(Dialect):
    KEEP_ALIVE = b": keep-alive\n\n"

    def __init__(self, limits: Limits) -> None:
        super().__init__(limits)
        self._custom_tools: set[str] = set()  # the model sees each as a function of one string

    def map_request(self, body: Json) -> Json:
        self.fit_to_limits(body, "max_tokens", "max_completion_tokens")
        if tools := body.get("tools"):
            self._custom_tools = {tool["custom"]["name"] for tool in tools if tool.get("type") == "custom"}
            body["tools"] = [_as_function(tool) for tool in tools]
            _map_tool_choice(body)
        messages = body["messages"]
        is_question = [each["role"] for each in messages[-2:]] != ["tool", "user"]  # how clients send a tool's image
        for message in messages:
            if "content" in message and not (message is messages[-1] and message["role"] == "user" and is_question):
                sees = self.limits.sees and message["role"] in ("user", "tool")
                message["content"] = without_media(message["content"], sees=sees)
            for call in message.get("tool_calls") or ():
                if custom := call.pop("custom", None):
                    arguments = encode_custom_tool_input(custom["input"])
                    call.update(type="function", function={"name": custom["name"], "arguments": arguments})
        return body

    def overflow_error(self, overflow: Overflow) -> Response:
        message = (
            f"This model's maximum context length is {overflow.context} tokens. However, your messages resulted in "
            f"{overflow.prompt_tokens} tokens. Please reduce the length of the messages."
        )
        return JSONResponse(openai_error("context_length_exceeded", message, "messages"), 400)

    def map_reply(self, status: int, body: bytes) -> Response | None:
        if status == 200 and self._custom_tools:
            return JSONResponse(self._restore_custom_calls(json.loads(body), "message"))
        return super().map_reply(status, body)

    def map_events(self, events: bytes) -> bytes:
        if not (self._custom_tools and events.startswith(b"data: {") and b'"tool_calls"' in events):
            return events
        chunk = self._restore_custom_calls(json.loads(events.removeprefix(b"data: ")), "delta")
        return f"data: {json.dumps(chunk)}\n\n".encode()

    def _restore_custom_calls(self, reply: Json, field: str) -> Json:
        """A streamed call comes whole, in one chunk."""
        for choice in reply.get("choices", ()):
            for call in choice[field].get("tool_calls") or ():
                if (name := call["function"].get("name")) in self._custom_tools:
                    text = decode_custom_tool_input(call.pop("function")["arguments"])
                    call.update(type="custom", custom={"name": name, "input": text})
        return reply


def _as_function(tool: Json) -> Json:
    if tool.get("type") != "custom":
        return tool
    custom = tool["custom"]
    description, grammar = custom.get("description"), (custom.get("format") or {}).get("grammar")
    function = {"name": custom["name"], "description": with_grammar(description, grammar) if grammar else description}
    return {"type": "function", "function": function | {"parameters": custom_tool_parameters()}}


def _map_tool_choice(body: Json) -> None:
    match body.get("tool_choice"):
        case {"type": "custom", "custom": named}:
            body["tool_choice"] = {"type": "function", "function": named}
        case {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": allowed}}:
            names = {tool[tool["type"]]["name"] for tool in allowed}
            body.update(tool_choice=mode, tools=[tool for tool in body["tools"] if tool["function"]["name"] in names])
