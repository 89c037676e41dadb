"""Leave out a tool call that `max_tokens` or a stop string cut short.

vLLM closes it with the arguments that it has so far, and agents run any call that parses.
"""

import json
from collections.abc import Sequence
from typing import Any

from vllm.parser.abstract_parser import DelegatingParser

from strata_patches.replace import replace


def apply(parser: type = DelegatingParser) -> None:
    @replace(parser, "parse", expects=("model_output", "enable_auto_tools", "model_output_token_ids"))
    def parse(
        stock: Any,
        self: Any,
        model_output: str,
        request: Any,
        enable_auto_tools: bool = False,
        model_output_token_ids: Sequence[int] = (),
    ) -> tuple[Any, Any, Any]:
        reasoning, content, calls = stock(self, model_output, request, enable_auto_tools, model_output_token_ids)
        has_ended = self.model_tokenizer.eos_token_id in model_output_token_ids[-1:]
        if calls and not has_ended and not _is_last_finished(self.tool_parser, model_output, calls):
            calls = calls[:-1]
        return reasoning, content, calls


def _is_last_finished(tool_parser: Any, text: str, calls: list[Any]) -> bool:
    engine = getattr(tool_parser, "_parser_engine", None)
    terminals = engine.parser_engine_config.terminals if engine else {}

    def count(name: str) -> int:
        spellings = terminals.get(name, ())
        return sum(map(text.count, [spellings] if isinstance(spellings, str) else spellings))

    if "TOOL_END" in terminals and count("TOOL_START"):
        return max(map(count, ("FUNC_END", "INVOKE_END", "TOOL_END"))) >= len(calls)
    try:
        json.loads(calls[-1].arguments)
    except ValueError:
        return False
    return True
