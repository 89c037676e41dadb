"""Finds the commands, runs the one that was asked for, and shows bad input without a traceback."""

import argparse
import importlib
import os
import pkgutil
import sys
from collections.abc import Sequence
from importlib.metadata import version

from strata_placement.errors import PlanError
from strata_vllm.cli import commands
from strata_vllm.errors import StrataError


def main(argv: Sequence[str] | None = None) -> None:
    args = _parser().parse_args([_with_dashes(word) for word in (sys.argv[1:] if argv is None else argv)])
    try:
        args.run(args)
        sys.stdout.flush()
    except (StrataError, PlanError) as error:
        sys.exit(f"strata {args.command}: {error}")
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("strata", description="Tools for serving with Strata.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"strata {version('strata-vllm')}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for found in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{found.name}")
        subparser = subparsers.add_parser(
            found.name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_flags(subparser)
        subparser.set_defaults(run=module.run)
    return parser


def _with_dashes(word: str) -> str:
    """vLLM takes --max_model_len for --max-model-len."""
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if word.startswith("--") else word
