"""The patches of an API server's process. The engine's processes need none of them."""

from strata_patches import chat_template, inline_system, loose_tools, prompt_length, raw_grammars, whole_tool_calls
from strata_vllm.api import conversation


def patch_routes() -> None:
    chat_template.apply(conversation.fit)
    inline_system.apply()
    loose_tools.apply()
    prompt_length.apply()
    raw_grammars.apply()
    whole_tool_calls.apply()
