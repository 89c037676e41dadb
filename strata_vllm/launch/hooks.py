"""What happens as vLLM turns arguments into an engine's configuration. Heavy imports wait until Strata is asked for."""

import argparse
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from strata_vllm.api import exposure
from strata_vllm.errors import StrataError
from strata_vllm.launch import forking
from strata_vllm.launch.settings import KEY, Settings
from strata_vllm.spec import launch

_INHERITED = "STRATA_IN_USE"  # tells the engine's processes to register what their configuration names


def add_flags(parser: argparse.ArgumentParser) -> None:
    from strata_patches import parsed_args

    group = parser.add_argument_group("Strata", "Serve mixture-of-experts models larger than VRAM.")
    group.add_argument("--plugin", type=str.lower, choices=["strata"], help="Turn Strata on.")
    Settings.add_to(group)
    # vLLM's defaults cannot be told from `--reasoning-parser none` and `--no-enable-prompt-tokens-details`.
    parser.set_defaults(reasoning_parser=None, enable_prompt_tokens_details=None)
    parsed_args.apply(_on_parsed)


def _on_parsed(args: argparse.Namespace) -> None:
    is_asked_for = getattr(args, "plugin", None) or KEY in (getattr(args, "additional_config", None) or {})
    if is_asked_for and _is_server(args):
        exposure.listen_locally(args)
        exposure.keep_python_server()
        if args.data_parallel_size > 1 and not getattr(args, "headless", True) and args.api_server_count is None:
            args.api_server_count = 1  # vLLM's default is one for each replica
        args.enable_auto_tool_choice &= args.tool_call_parser not in (None, "none")  # it is set again with the parser
        return
    for name, stock in (("reasoning_parser", ""), ("enable_prompt_tokens_details", False)):
        if getattr(args, name, stock) is None:
            setattr(args, name, stock)


def from_command_line(args: argparse.Namespace) -> argparse.Namespace:
    """Changes `args` itself: vLLM hands it on to further API servers, which load plugins too late to see it."""
    settings, additional = Settings.given_in(args), getattr(args, "additional_config", None) or {}
    if not getattr(args, "plugin", None) and KEY not in additional:
        if settings:
            sys.exit(f"{Settings.spell(min(settings))} needs --plugin strata.")
        return args
    if launch.KEY in additional:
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
    if launch.KEY in args.additional_config:
        return _finish(args, create)
    return _create_offline(args, create)


def _create_offline(args: Any, create: Callable[[], Any]) -> Any:
    from strata_patches import engine_launch
    from strata_vllm.launch import shown_cards

    shown_cards.restore()  # an earlier start may have failed before its engine was launched
    engine_launch.apply(shown_cards.restore)
    try:
        _prepare(args)
        return _finish(args, create)
    except BaseException:
        shown_cards.restore()
        raise


def _finish(args: Any, create: Callable[[], Any]) -> Any:
    from vllm import AsyncEngineArgs

    from strata_vllm.launch.engine_config import finish

    if isinstance(args, AsyncEngineArgs):  # each API server comes here, and only the first sees the command line
        from strata_vllm.api.serving import patch_routes

        patch_routes()
    return finish(create())


def register_loading_if_inherited() -> None:
    if os.environ.get(_INHERITED):
        from strata_vllm.api.template_log import escape_template_errors
        from strata_vllm.engine.registration import register

        register()
        escape_template_errors()


def _prepare(args: Any) -> None:
    from strata_vllm.api import defaults
    from strata_vllm.launch.engine_config import prepare
    from strata_vllm.launch.nodes.together import follow_first_node

    if not isinstance(given := args.additional_config[KEY], Mapping):
        raise StrataError(f'additional_config["{KEY}"] is {given!r}, but must be a dictionary. Use {{}} for defaults.')
    settings = Settings.parse(given)
    exposure.keep_engine_private()
    if _is_server(args):
        exposure.refuse_unguarded(args)
        defaults.accept_any_model_name(args)
    spec = prepare(args, settings)
    forking.prepare()
    if _is_server(args) and not args.node_rank:
        defaults.set_server_defaults(args, spec.parsers)
    if args.nnodes > 1:
        follow_first_node(args)
    os.environ[_INHERITED] = "1"
    register_loading_if_inherited()


def _is_server(args: Any) -> bool:
    return hasattr(args, "middleware")
