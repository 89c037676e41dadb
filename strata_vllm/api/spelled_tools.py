"""Tools as plain text, for a chat template that would leave them out. Calls are asked for in Hermes's format."""

import json

from strata_vllm.api.errors import Json

_INSTRUCTIONS = """You can call these tools:
<tools>
{tools}
</tools>
Write each call in this form, and its result will follow:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


def spell_out(messages: list[Json], tools: list[Json] | None) -> list[Json]:
    spelled = [_spell_message(message) for message in messages]
    if not tools:
        return spelled
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    return [{"role": "system", "content": _INSTRUCTIONS.format(tools=listed)}, *spelled]


def text_of(message: Json) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)


def _spell_message(message: Json) -> Json:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{text_of(message)}\n</tool_response>"}
    if not message.get("tool_calls"):
        return message
    calls = ({key: call["function"][key] for key in ("name", "arguments")} for call in message["tool_calls"])
    lines = [
        text_of(message),
        *(f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>" for call in calls),
    ]
    return {"role": "assistant", "content": "\n".join(filter(None, lines))}
