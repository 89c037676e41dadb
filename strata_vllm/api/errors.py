"""Errors in the forms that each API's clients look for."""

import re
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

_OVERFLOW = re.compile(r"This model's maximum context length is (\d+) tokens\. However, your prompt contains (\d+) ")


@dataclass(frozen=True)
class Overflow:
    """A prompt that leaves no room for a reply."""

    prompt_tokens: int
    context: int

    @classmethod
    def find(cls, message: str) -> "Overflow | None":
        """vLLM's routes turn exceptions into text before anything else can see them."""
        match = _OVERFLOW.match(message)
        return cls(int(match[2]), int(match[1])) if match else None


def openai_error(code: str, message: str, param: str | None = None) -> Json:
    return {"error": {"message": message, "type": "invalid_request_error", "param": param, "code": code}}


def anthropic_error(kind: str, message: str) -> Json:
    return {"type": "error", "error": {"type": kind, "message": message}}
