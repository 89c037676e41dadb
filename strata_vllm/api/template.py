"""What a chat template accepts, found by rendering short conversations with it."""

import functools
from dataclasses import dataclass
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_TOOL = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "A probe.",
        "parameters": {"type": "object", "properties": {"text": {"type": "string", "description": "Text."}}},
    },
}


@dataclass(frozen=True)
class TemplateRules:
    takes_system: bool = True
    takes_late_system: bool = True
    takes_repeated_user: bool = True
    takes_greeting: bool = True  # an assistant's message before the first of the user
    needs_user: bool = False
    shows_tools: bool = True
    shows_tool_references: bool = True
    shows_tool_pictures: bool = False
    efforts: tuple[str, ...] = ()  # from the least; none if any will do
    takes_no_effort: bool = True

    def nearest_effort(self, effort: Any) -> Any:
        """A tie goes up: `high`, which clients send by default, then meets a template's default of `xhigh`."""
        if effort == "none":
            return effort if self.takes_no_effort else None  # `enable_thinking` says it too
        if effort not in EFFORTS or not self.efforts:
            return effort
        return min(reversed(self.efforts), key=lambda known: abs(EFFORTS.index(known) - EFFORTS.index(effort)))


@functools.lru_cache(maxsize=8)
def rules_of(template: str) -> TemplateRules:
    if _render(template, "user") is None:  # it needs more than a probe gives, so nothing can be learned
        return TemplateRules()

    def keeps(roles: str) -> bool:
        """Some templates refuse a message in the wrong place. Others drop it, or move it to the top."""
        text = _render(template, roles) or ""
        places = [text.find(_words(index)) for index in range(len(roles.split()))]
        return -1 not in places and places == sorted(places)

    late = ("system system user", "system user assistant system user", "system user assistant user system")
    with_late, without = _render(template, late[2]), _render(template, "system user assistant user") or ""
    opening = without.partition(_words(3))[2][-8:]  # of the reply, which must still come last
    return TemplateRules(
        takes_system=keeps("system user"),
        takes_late_system=all(map(keeps, late)) and (with_late or "").endswith(opening),
        takes_repeated_user=keeps("user user"),
        takes_greeting=keeps("assistant user"),
        needs_user=not keeps("assistant"),
        shows_tools="probe_tool" in (_render(template, "user", tools=[_TOOL]) or "probe_tool"),
        shows_tool_references="tool_reference" in template,
        shows_tool_pictures=_shows_tool_pictures(template),
        efforts=_known_efforts(template),
        takes_no_effort=_render(template, "user", reasoning_effort="none", enable_thinking=False) is not None,
    )


def openings(template: str) -> list[str]:
    """What lies between the system prompt and a question, what follows a question, and that once it has its answer."""
    question, found, _ = (_render(template, "system user") or "").partition(_words(0))[2].partition(_words(1))
    chats = (_render(template, roles) or "" for roles in ("user", "user assistant user"))
    return [question if found else "", *(text.partition(_words(0))[2] for text in chats)]


def _shows_tool_pictures(template: str) -> bool:
    text = {"type": "text", "text": _words(2)}
    shown, plain = (_render(template, "user assistant tool", parts) for parts in ([text, {"type": "image"}], [text]))
    return None not in (shown, plain) and shown != plain and "'type'" not in str(shown)  # which a printed list has


def _known_efforts(template: str) -> tuple[str, ...]:
    """A template refuses other efforts, or treats them as its default, which is of use only if it has a name."""

    def render(effort: str) -> str | None:
        return _render(template, "user", reasoning_effort=effort, enable_thinking=True)

    unknown = render("unheard-of")
    known = {
        effort: text
        for effort in EFFORTS
        if (text := render(effort)) and (text != unknown or f"'{effort}'" in template or f'"{effort}"' in template)
    }
    return tuple(known) if unknown is None or unknown in known.values() else ()


def _words(index: int) -> str:
    return f"Probe{index}"


def _render(template: str, roles: str, last_content: Any = None, **variables: Any) -> str | None:
    messages = [{"role": role, "content": _words(index)} for index, role in enumerate(roles.split())]
    messages[-1]["content"] = last_content or messages[-1]["content"]
    try:
        (text,), _ = render_jinja_template(
            [messages], chat_template=template, add_generation_prompt=True, bos_token="", eos_token="", **variables
        )
    except Exception:  # a template is a program, and refuses with any error
        return None
    return text
