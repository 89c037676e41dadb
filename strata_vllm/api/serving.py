"""The patches of an API server's process. The engine's processes need none of them."""

import functools
import os

from strata_patches import (
    answer_start,
    chat_template,
    chat_tokens,
    foreign_features,
    harmony_replies,
    inline_system,
    loose_tools,
    prompt_length,
    raw_grammars,
    unfinished_calls,
    whole_tool_calls,
)
from strata_vllm.api import conversation, defaults, known_tokens, parsers


@functools.cache  # several wrap one function, so `replace` cannot tell that they are there
def patch_routes() -> None:
    reads_spelled_calls = os.environ.get(defaults.TOOL_PARSER) == parsers.HERMES
    chat_template.apply(functools.partial(conversation.fit, may_spell_tools=reads_spelled_calls))
    chat_tokens.apply(known_tokens.encode)
    foreign_features.apply()
    inline_system.apply()
    prompt_length.apply()
    raw_grammars.apply()
    patch_parsers()


def patch_parsers() -> None:
    loose_tools.apply()
    unfinished_calls.apply()
    whole_tool_calls.apply()
    answer_start.apply()
    harmony_replies.apply()
