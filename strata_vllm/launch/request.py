"""Whether the command line asks for Strata. That must be known before vLLM can parse it."""

import argparse
import re
import sys

from strata_vllm.launch.config_file import asks_for_strata

_DOTTED_KEY = re.compile(r"--additional[-_]config\.strata\b")


def is_asked_on_command_line() -> bool:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--plugin", "--plugi", "--plug", "--plu", nargs="?")  # vLLM's parser takes these for it
    parser.add_argument("--help", nargs="?")
    parser.add_argument("--config", nargs="?", action="append", default=[])
    parser.add_argument("--additional-config", "--additional_config", nargs="?")
    known, others = parser.parse_known_args(sys.argv[1:])
    has_key = re.search(r'"strata"\s*:', known.additional_config or "") or any(map(_DOTTED_KEY.match, others))
    is_in_file = any(asks_for_strata(path) for path in known.config if path)
    return bool(known.plugin or has_key) or (known.help or "").lower().startswith("strata") or is_in_file
