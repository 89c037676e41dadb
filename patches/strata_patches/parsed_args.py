"""See a command line as soon as it is parsed. vLLM binds its socket before the engine's arguments are made."""

from argparse import Namespace
from collections.abc import Callable
from typing import Any

from vllm.utils.argparse_utils import FlexibleArgumentParser

from strata_patches.replace import replace


def apply(on_parsed: Callable[[Namespace], None]) -> None:
    @replace(FlexibleArgumentParser, "parse_args", expects=("args",))
    def parse_args(stock: Any, *args: Any, **kwargs: Any) -> Namespace:
        parsed = stock(*args, **kwargs)
        on_parsed(parsed)
        return parsed
