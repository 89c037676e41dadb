"""Read --config with a reader of our own, in each way that the flag can be written.

vLLM accepts `--config=FILE` and ignores it. It also drops a `false`, since it asks the wrong parser for the flag's
opposite, and turns an empty value into the word None.
"""

import argparse
import sys
from collections.abc import Callable, Mapping
from typing import Any

from vllm.utils.argparse_utils import FlexibleArgumentParser

from strata_patches.replace import replace

FLAG = "--config"


def apply(read_flags: Callable[[str, Mapping[str, argparse.Action]], list[str]]) -> None:
    @replace(FlexibleArgumentParser, "parse_args", expects=("args", "namespace"))
    def parse_args(stock: Any, self: Any, args: list[str] | None = None, namespace: Any = None) -> Any:
        given = sys.argv[1:] if args is None else args
        words = [part for word in given for part in (word.split("=", 1) if word.startswith(f"{FLAG}=") else [word])]
        if words.count(FLAG) > 1:
            self.exit(2, f"{FLAG} is given twice. Put the settings in one file.\n")
        return stock(self, words, namespace)

    @replace(FlexibleArgumentParser, "_pull_args_from_config", expects=("args",))
    def pull(stock: Any, self: Any, args: list[str]) -> list[str]:
        return stock(_innermost(self, args), args)

    @replace(FlexibleArgumentParser, "load_config_file", expects=("file_path",))
    def load(stock: Any, self: Any, file_path: str) -> list[str]:
        # The last word ends a list of values, which would otherwise take in the command line's next word.
        return [*read_flags(file_path, self._option_string_actions), f"{FLAG}={file_path}"]


def _innermost(parser: argparse.ArgumentParser, words: list[str]) -> argparse.ArgumentParser:
    """That of the subcommand which the words begin with."""
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction) and words and words[0] in action.choices:
            return _innermost(action.choices[words[0]], words[1:])
    return parser
