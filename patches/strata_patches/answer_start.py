"""Drop the newlines that a model writes between its reasoning and its answer. Agents show them as a message."""

from typing import Any

from vllm.parser.abstract_parser import DelegatingParser

from strata_patches.replace import replace


def apply() -> None:
    @replace(DelegatingParser, "parse", expects=("model_output", "request"))
    def parse(stock: Any, self: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
        reasoning, content, calls = stock(self, *args, **kwargs)
        return reasoning, (content.lstrip("\n") or None) if reasoning and content else content, calls

    @replace(DelegatingParser, "parse_delta", expects=("delta_text", "finished"))
    def parse_delta(stock: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        delta = stock(self, *args, **kwargs)
        if delta and delta.reasoning:
            self.strata_awaits_answer = True
        if delta and delta.content and getattr(self, "strata_awaits_answer", False):
            delta.content = delta.content.lstrip("\n") or None
            self.strata_awaits_answer = not delta.content
        return delta
