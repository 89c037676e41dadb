"""Add flags to vLLM's parsers, and see its arguments before they become a configuration.

vLLM's only parser hook belongs to the platform class, which a plugin cannot be on a machine with a GPU. Plugins load
while `AsyncEngineArgs.add_cli_args` is running, so the function that it calls next is the one to wrap.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any

from vllm.engine.arg_utils import EngineArgs

from strata_patches.replace import replace


def apply(
    add_flags: Callable[[ArgumentParser], None],
    from_command_line: Callable[[Namespace], Namespace],
    create_config: Callable[[EngineArgs, Callable[[], Any]], Any],
) -> None:
    @replace(EngineArgs, "add_cli_args", expects=("parser",))
    def add_cli_args(stock: Any, parser: ArgumentParser) -> ArgumentParser:
        parser = stock(parser)
        add_flags(parser)
        return parser

    @replace(EngineArgs, "from_cli_args", expects=("args",))
    def from_cli_args(stock: Any, cls: type, args: Namespace) -> EngineArgs:
        return stock(cls, from_command_line(args))

    @replace(EngineArgs, "create_engine_config", expects=("usage_context",))
    def create_engine_config(stock: Any, self: EngineArgs, *args: Any, **kwargs: Any) -> Any:
        return create_config(self, lambda: stock(self, *args, **kwargs))
