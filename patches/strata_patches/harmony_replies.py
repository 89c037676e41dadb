"""Let Harmony's parser read a whole reply after it has read some of it as a stream, as `whole_tool_calls` has it do.

Unlike the others, it keeps its place between calls.
"""

from typing import Any

from vllm.parser.harmony import HarmonyParser

from strata_patches import unfinished_calls, whole_tool_calls
from strata_patches.replace import replace


def apply() -> None:
    @replace(HarmonyParser, "parse", expects=("model_output_token_ids",))
    def parse(stock: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        self._parser, self._current_message_tokens = None, []
        self._num_processed_messages = self._num_counted_tokens = self._num_reasoning_tokens = 0
        return stock(self, *args, **kwargs)

    unfinished_calls.apply(HarmonyParser)
    whole_tool_calls.apply(HarmonyParser)
