"""What the three APIs share."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from starlette.responses import Response

from strata_vllm.api.errors import Json, Overflow

_PICTURES = ("image", "image_url", "input_image")
_OTHER_MEDIA = ("document", "file", "input_file", "input_audio")
LEFT_OUT = "[An attachment is left out here: this model reads only text.]"
UNREAD = "[An attachment is left out here: this model cannot read it.]"


@dataclass(frozen=True)
class Limits:
    context: int
    reasons: bool
    sees: bool = False


class Dialect(ABC):
    """One request and its reply."""

    KEEP_ALIVE: ClassVar[bytes]

    def __init__(self, limits: Limits) -> None:
        self.limits = limits

    def map_body(self, body: bytes) -> bytes:
        try:
            return json.dumps(self.map_request(json.loads(body))).encode()
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            return body  # vLLM names the field that is wrong

    @abstractmethod
    def map_request(self, body: Json) -> Json:
        """May change `body`, and may raise if it is not of the API's form."""

    @abstractmethod
    def overflow_error(self, overflow: Overflow) -> Response: ...

    def map_reply(self, status: int, body: bytes) -> Response | None:
        """None leaves it as it is."""
        overflow = Overflow.find(error_message(body)) if status == 400 else None
        return self.overflow_error(overflow) if overflow else None

    def map_events(self, events: bytes) -> bytes:
        return events

    def fit_to_limits(self, body: Json, *max_tokens_fields: str) -> None:
        """vLLM cuts a reply to the room that the prompt leaves, but refuses a limit above the whole context."""
        for field in max_tokens_fields:
            if isinstance(body.get(field), int):
                body[field] = min(body[field], self.limits.context)
        if not self.limits.reasons:
            body.pop("thinking_token_budget", None)


def error_message(body: bytes) -> str:
    reply = json.loads(body)
    return reply["error"]["message"] if "error" in reply else str(reply.get("detail"))


def event(data: Json) -> bytes:
    return f"event: {data['type']}\ndata: {json.dumps(data)}\n\n".encode()


def without_media(content: Any, text_type: str = "text", sees: bool = False) -> Any:
    """For tools' results and earlier turns, which an agent sends again with every request: a 400 would be for good."""
    if not isinstance(content, list):
        return content
    left_out, kinds = {"type": text_type, "text": UNREAD if sees else LEFT_OUT}, _OTHER_MEDIA + _PICTURES * (not sees)
    return [left_out if isinstance(part, dict) and part.get("type") in kinds else part for part in content]


def with_grammar(description: str | None, grammar: Json) -> str:
    """The model is shown a custom tool's grammar. Inside a call's own syntax, it cannot be enforced."""
    rule = f"The input must follow this {grammar['syntax']} grammar:\n{grammar['definition']}"
    return f"{description}\n\n{rule}" if description else rule
