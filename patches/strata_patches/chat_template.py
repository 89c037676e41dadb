"""Change what goes into a chat template, for every route. A renderer binds the function when it is made."""

from collections.abc import Callable
from typing import Any

from vllm.renderers import hf

from strata_patches.replace import replace

Fit = Callable[[str, list[Any], dict[str, Any]], tuple[list[Any], dict[str, Any]]]


def apply(fit: Fit) -> None:
    @replace(hf, "safe_apply_chat_template", expects=("model_config", "tokenizer", "conversation", "chat_template"))
    def safe_apply_chat_template(
        stock: Any, model_config: Any, tokenizer: Any, conversation: Any, **kwargs: Any
    ) -> Any:
        given, tools = kwargs.get("chat_template"), kwargs.get("tools")
        if template := hf.resolve_chat_template(tokenizer, given, tools, model_config=model_config):
            conversation, kwargs = fit(template, conversation, kwargs)
        return stock(model_config, tokenizer, conversation, **kwargs)
