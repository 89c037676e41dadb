"""Give one error, with the true count, for every prompt that leaves no room for a reply.

vLLM stops counting one token past the context, but agents work out from the count how much to drop. And a prompt that
fills the context exactly gets another error on each route.
"""

from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.renderers.params import TokenizeParams

from strata_patches.replace import replace


def apply() -> None:
    @replace(TokenizeParams, "get_encode_kwargs")
    def get_encode_kwargs(stock: Any, self: TokenizeParams) -> dict[str, Any]:
        # A tokenizer cuts only what it has already encoded, so this costs nothing.
        return stock(self) | ({"truncation": False, "max_length": None} if _must_leave_room(self) else {})

    @replace(TokenizeParams, "_token_len_check", expects=("tokens",))
    def token_len_check(stock: Any, self: TokenizeParams, tokenizer: Any, tokens: Any) -> Any:
        if _must_leave_room(self) and len(tokens) >= self.max_total_tokens:
            raise too_long(self.max_total_tokens, len(tokens), "input tokens")
        return stock(self, tokenizer, tokens)

    @replace(TokenizeParams, "_text_len_check", expects=("text",))
    def text_len_check(stock: Any, self: TokenizeParams, tokenizer: Any, text: str) -> str:
        if tokenizer and _must_leave_room(self) and len(text) > self.max_total_tokens * tokenizer.max_chars_per_token:
            raise too_long(
                self.max_total_tokens, -(-len(text) // tokenizer.max_chars_per_token), "input tokens or more"
            )
        return stock(self, tokenizer, text)


def _must_leave_room(params: TokenizeParams) -> bool:
    is_bounded = params.max_total_tokens is not None and params.truncate_prompt_tokens is None
    return is_bounded and params.max_output_tokens != 0


def too_long(context: int, count: int, unit: str) -> VLLMValidationError:
    return VLLMValidationError(
        f"This model's maximum context length is {context} tokens. However, your prompt contains "
        f"{count} {unit}, which leaves no room for a reply. Please reduce the length of the input prompt.",
        parameter="input_tokens",
        value=count,
    )
