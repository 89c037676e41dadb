"""Refuse media that a client has processed itself. vLLM's scale-out route hands it to the worker all but unchecked."""

from typing import Any

from vllm.entrypoints.scale_out.token_in_token_out.serving import ServingTokens
from vllm.exceptions import VLLMValidationError

from strata_patches.replace import replace


def apply() -> None:
    @replace(ServingTokens, "build_engine_input", expects=("request",))
    def build_engine_input(stock: Any, self: ServingTokens, request: Any, *args: Any, **kwargs: Any) -> Any:
        if request.features:
            raise VLLMValidationError("Strata takes no processed media. Send content_parts.", parameter="features")
        return stock(self, request, *args, **kwargs)
