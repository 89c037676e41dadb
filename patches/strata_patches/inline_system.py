"""Leave the system messages of /v1/messages where they are, for `chat_template` to place.

vLLM moves them to the top if the template refuses them elsewhere, so that each new one empties the prefix cache.
"""

from typing import Any

from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
from vllm.renderers.hf import HfRenderer

from strata_patches.replace import replace


def apply() -> None:
    @replace(AnthropicServingMessages, "_should_merge_inline_system", expects=("online_renderer",))
    def should_merge(stock: Any, cls: type, online_renderer: Any) -> bool:
        return not isinstance(online_renderer.renderer, HfRenderer) and stock(cls, online_renderer)
