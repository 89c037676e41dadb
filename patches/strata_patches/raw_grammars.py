"""Hold a plain completion to its grammar from the first token, unless its prompt opens a block of reasoning.

With a reasoning parser, vLLM waits for the end of reasoning first. Outside a chat, that may never come.
"""

from typing import Any

from vllm.v1.engine.async_llm import AsyncLLM

from strata_patches.replace import replace

_OPENING_TOKENS = 3  # the tag, and the white space after it


def apply() -> None:
    @replace(AsyncLLM, "generate", expects=("prompt", "reasoning_ended"))
    def generate(stock: Any, self: AsyncLLM, prompt: Any, *args: Any, **kwargs: Any) -> Any:
        config = self.vllm_config.reasoning_config
        if "reasoning_ended" not in kwargs and config and config.enabled and isinstance(prompt, dict):
            tail = (prompt.get("prompt_token_ids") or [])[-_OPENING_TOKENS:]
            if config.reasoning_start_token_ids[-1] not in tail:
                kwargs["reasoning_ended"] = True
        return stock(self, prompt, *args, **kwargs)
