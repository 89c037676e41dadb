"""The patches of an API server's process. The engine's processes need none of them."""

import functools

from strata_patches import (
    answer_start,
    chat_template,
    inline_system,
    loose_tools,
    prompt_length,
    raw_grammars,
    unfinished_calls,
    whole_tool_calls,
)
from strata_vllm.api import conversation


@functools.cache  # several wrap one function, so `replace` cannot tell that they are there
def patch_routes() -> None:
    chat_template.apply(conversation.fit)
    inline_system.apply()
    prompt_length.apply()
    raw_grammars.apply()
    patch_parsers()


def patch_parsers() -> None:
    loose_tools.apply()
    unfinished_calls.apply()
    whole_tool_calls.apply()
    answer_start.apply()
