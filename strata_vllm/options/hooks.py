"""What happens as vLLM turns arguments into an engine's configuration. Heavy imports wait until Strata is asked for."""

import argparse
import os
import sys
from collections.abc import Callable
from typing import Any

from strata_vllm.errors import StrataError
from strata_vllm.options import flags
from strata_vllm.options.settings import CHECKPOINT_KEY, KEY

_INHERITED = "STRATA_IN_USE"  # tells the engine's processes to register what their configuration names


def from_command_line(args: argparse.Namespace) -> argparse.Namespace:
    """Changes `args` itself: vLLM hands it on to further API servers, which load plugins too late to see it."""
    settings, additional = flags.given_settings(args), getattr(args, "additional_config", None) or {}
    if not getattr(args, "plugin", None) and KEY not in additional:
        if settings:
            sys.exit(f"--strata-{min(settings).replace('_', '-')} needs --plugin strata.")
        return args
    if CHECKPOINT_KEY in additional:
        return args
    given = additional.get(KEY, {})
    args.additional_config = additional | {KEY: given | settings if isinstance(given, dict) else given}
    try:
        _prepare(args)
    except StrataError as error:
        sys.exit(f"Strata cannot start: {error}")
    return args


def create_config(args: Any, create: Callable[[], Any]) -> Any:
    if not isinstance(args.additional_config, dict) or KEY not in args.additional_config:
        return create()
    if CHECKPOINT_KEY not in args.additional_config:
        _prepare(args)

    from strata_vllm.options.engine_config import finish

    return finish(create())


def register_loading_if_inherited() -> None:
    if os.environ.get(_INHERITED):
        from strata_vllm.loading.registration import register

        register()


def _prepare(args: Any) -> None:
    from strata_vllm.options.engine_config import prepare

    prepare(args)
    os.environ[_INHERITED] = "1"
    register_loading_if_inherited()
