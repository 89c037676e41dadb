"""Whether the command line asks for Strata. That must be known before vLLM can parse it."""

import argparse
import sys

from strata_vllm.options.config_file import asks_for_strata


def is_asked_on_command_line() -> bool:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--plugin", "--plugi", "--plug", "--plu", nargs="?")  # vLLM's parser takes these for it
    parser.add_argument("--help", nargs="?")
    parser.add_argument("--config", nargs="?", action="append", default=[])
    known = parser.parse_known_args(sys.argv[1:])[0]
    is_in_file = any(asks_for_strata(path) for path in known.config if path)
    return bool(known.plugin) or (known.help or "").lower().startswith("strata") or is_in_file
