"""Reshapes a conversation into one that the chat template accepts.

No step moves text towards the start, so a conversation that grows at its end keeps its prefix in the cache.
"""

import itertools
from typing import Any

from strata_vllm.api import spelled_tools
from strata_vllm.api.errors import Json
from strata_vllm.api.template import TemplateRules, rules_of

NO_USER = "Continue."


def fit(
    template: str, messages: list[Json], arguments: dict[str, Any], may_spell_tools: bool = False
) -> tuple[list[Json], dict[str, Any]]:
    """Takes and gives what goes into the template. It changes neither in place."""
    rules = rules_of(template)
    arguments = dict(arguments)
    if effort := rules.nearest_effort(arguments.pop("reasoning_effort", None)):
        arguments["reasoning_effort"] = effort
    messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
    if not rules.shows_tool_references:
        messages = [_name_tool_references(each) for each in messages]
    if rules.shows_tool_pictures:
        messages = _return_pictures(messages)
    if may_spell_tools and not rules.shows_tools:
        messages = spelled_tools.spell_out(messages, arguments.get("tools"))
    if not rules.takes_late_system:
        messages = _place_instructions(messages, rules)
    messages = _supply_user(messages, rules)
    return (messages if rules.takes_repeated_user else _join_users(messages)), arguments


def _place_instructions(messages: list[Json], rules: TemplateRules) -> list[Json]:
    """A late one joins the message beside it.

    As a user's message of its own it would start a new question, and Qwen's templates then drop the reasoning of
    every turn before it: from the model's view, and from the cache.
    """
    leading = list(itertools.takewhile(_is_system, messages)) if rules.takes_system else []
    placed = [leading[0] | {"content": _join(*(each["content"] for each in leading))}] if leading else []
    waiting = None
    for message in messages[len(leading) :]:
        if not _is_system(message):
            if waiting and message["role"] == "assistant":
                placed.append({"role": "user", "content": waiting})
            elif waiting:
                message = message | {"content": _join(waiting, message["content"])}
            placed.append(message)
            waiting = None
        elif placed and placed[-1]["role"] in ("user", "tool"):
            placed[-1] = placed[-1] | {"content": _join(placed[-1]["content"], _as_note(message))}
        else:
            waiting = _join(waiting, _as_note(message))
    return [*placed, {"role": "user", "content": waiting}] if waiting else placed


def _supply_user(messages: list[Json], rules: TemplateRules) -> list[Json]:
    """Only the opening decides, so the added message stays when the user speaks again."""
    start = len(list(itertools.takewhile(_is_system, messages)))
    opening = [each["role"] for each in messages[start : start + 1 + rules.takes_greeting]]
    if not messages or not rules.needs_user or "user" in opening:
        return messages
    return [*messages[:start], {"role": "user", "content": NO_USER}, *messages[start:]]


def _join_users(messages: list[Json]) -> list[Json]:
    joined: list[Json] = []
    for message in messages:
        if joined and joined[-1]["role"] == message["role"] == "user":
            message = message | {"content": _join(joined.pop()["content"], message["content"])}
        joined.append(message)
    return joined


def _return_pictures(messages: list[Json]) -> list[Json]:
    """vLLM and clients send a tool's pictures as a user's message after its result, which would be a new question."""
    placed: list[Json] = []
    for message in messages:
        content = message.get("content")
        has_only_pictures = isinstance(content, list) and {part["type"] for part in content} == {"image"}
        if has_only_pictures and message["role"] == "user" and placed and placed[-1]["role"] == "tool":
            placed[-1] = placed[-1] | {"content": _join(placed[-1]["content"], content)}
        else:
            placed.append(message)
    return placed


def _name_tool_references(message: Json) -> Json:
    if not isinstance(message.get("content"), list):
        return message
    parts = [
        {"type": "text", "text": f"The tool {part['name']} is available.\n"}
        if part["type"] == "tool_reference"
        else part
        for part in message["content"]
    ]
    return message | {"content": parts}


def _is_system(message: Json) -> bool:
    return message["role"] == "system"


def _as_note(message: Json) -> str:
    text = spelled_tools.text_of(message)
    return text and f"<system>\n{text}\n</system>"


def _join(*contents: str | list[Json] | None) -> str | list[Json]:
    """vLLM gives a template either strings or lists of parts, whichever it reads."""
    given = [content for content in contents if content]
    if not any(isinstance(content, list) for content in contents):
        return "\n\n".join(map(str, given))
    parts: list[Json] = []
    for content in given:
        parts += [{"type": "text", "text": "\n\n"}] if parts else []
        parts += [{"type": "text", "text": content}] if isinstance(content, str) else content
    return parts
