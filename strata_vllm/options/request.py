"""Whether the command line asks for Strata. That must be known before vLLM can parse it."""

import argparse
import sys
from pathlib import Path

import yaml


def is_asked_on_command_line() -> bool:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in ("--plugin", "--config", "--help"):
        parser.add_argument(flag, nargs="?", default="")
    known = parser.parse_known_args(sys.argv[1:])[0]
    return bool(known.plugin) or (known.help or "").lower().startswith("strata") or _is_asked_in(known.config)


def _is_asked_in(config: str | None) -> bool:
    if not config:
        return False
    try:
        settings = yaml.safe_load(Path(config).read_bytes())
    except (OSError, yaml.YAMLError):
        return False  # vLLM reports it
    return isinstance(settings, dict) and "plugin" in settings
