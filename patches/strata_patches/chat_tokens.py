"""Have a chat's text tokenized by a function that knows its `cache_salt`, which vLLM attaches only afterwards."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from vllm.renderers import hf
from vllm.renderers.base import BaseRenderer

from strata_patches.replace import replace

_KEY = "strata_salt"  # in a prompt, since context variables do not reach the tokenizer's threads
_salt: ContextVar[str | None] = ContextVar(_KEY, default=None)  # None outside a chat


def apply(encode: Callable[[Any, str, str], list[int]]) -> None:
    """`encode` takes the tokenizer, the text and the salt. It is used only where nothing is to be added or cut."""

    @replace(BaseRenderer, "render_chat_async", expects=("prompt_extras",))
    async def render_chat(stock: Any, self: BaseRenderer, *args: Any, **kwargs: Any) -> Any:
        earlier = _salt.set((kwargs.get("prompt_extras") or {}).get("cache_salt") or "")
        try:
            return await stock(self, *args, **kwargs)
        finally:
            _salt.reset(earlier)

    @replace(hf.BaseHfRenderer, "tokenize_prompt_async", expects=("prompt", "params"))
    def tokenize_later(stock: Any, self: BaseRenderer, prompt: Any, params: Any) -> Any:
        is_text = "prompt" in prompt and not {"prompt_token_ids", "prompt_embeds"} & prompt.keys()
        return stock(self, prompt | {_KEY: _salt.get()} if is_text else prompt, params)

    @replace(hf, "tokenize_prompt", expects=("tokenizer", "prompt", "params", "want_offsets"))
    def tokenize(stock: Any, tokenizer: Any, prompt: Any, params: Any, *, want_offsets: bool = False) -> Any:
        salt = prompt.pop(_KEY, None)
        if salt is None or want_offsets or params.add_special_tokens or params.truncate_prompt_tokens is not None:
            return stock(tokenizer, prompt, params, want_offsets=want_offsets)
        return prompt | {"prompt_token_ids": encode(tokenizer, prompt["prompt"], salt)}
