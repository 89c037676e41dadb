"""What both packages ask of the server. Prompts are short, since the CPU may be serving them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks.harness.metrics import metric, wait_until

TIMEOUT = 900.0
SYSTEM, QUESTION = "Be brief.", "What is the capital of France?"
COUNTING, ENDLESS = "Count from 1 to 9, with commas.", 2000
PLACE = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOL, TOOL_PURPOSE, TOOL_QUESTION = "get_weather", "Get a city's weather", "What is the weather in Boston?"
TOOL_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="


class Mismatch(Exception):
    """The server did not behave as vLLM does."""


@dataclass(frozen=True)
class Target:
    url: str
    model: str
    key: str

    def generated_tokens(self) -> float:
        return metric(self.url, "vllm:generation_tokens_total")

    def expect_cancelled(self, tokens_before: float) -> None:
        """Call once the client has left a request for ENDLESS tokens."""
        wait_until(lambda: not metric(self.url, "vllm:num_requests_running"))
        generated = self.generated_tokens() - tokens_before
        expect(generated < ENDLESS / 2, "generation to end with the connection", f"{generated:g} tokens")


def expect(condition: object, wanted: str, got: Any) -> None:
    if not condition:
        raise Mismatch(f"expected {wanted}, but got {got!r}")


def expect_error(kind: type[Exception], send: Callable[[], object]) -> None:
    try:
        reply = send()
    except kind:
        return
    raise Mismatch(f"expected {kind.__name__}, but got {reply!r}")
