"""Take a strict tool whose schema cannot be made into a grammar. The model sees it, and its arguments are left free."""

import functools
import json
from typing import Any

from vllm.parser import abstract_parser
from vllm.sampling_params import StructuredOutputsParams

from strata_patches.replace import replace, require


def apply() -> None:
    require(hasattr(abstract_parser, "_xgrammar_supports"), "vllm.parser.abstract_parser")

    @replace(abstract_parser.DelegatingParser, "_apply_structural_tag", expects=("request",))
    def apply_structural_tag(stock: Any, self: Any, request: Any) -> Any:
        for tool in request.tools or ():
            for function in getattr(tool, "tools", None) or [getattr(tool, "function", tool)]:
                if getattr(function, "strict", None) and not _can_constrain(json.dumps(function.parameters or {})):
                    function.strict = False
        return stock(self, request)


@functools.lru_cache(maxsize=256)
def _can_constrain(schema: str) -> bool:
    return abstract_parser._xgrammar_supports(StructuredOutputsParams(json=schema))
