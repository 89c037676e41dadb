"""Sets those of the HTTP server's arguments that the user left open."""

import argparse
import json
import os
from pathlib import Path

from transformers.utils import cached_file
from vllm.logger import init_logger
from vllm.renderers.chat_utils import load_chat_template

from strata_vllm.api import parsers
from strata_vllm.api.template import openings
from strata_vllm.conversations.turns.openings import KEY as OPENINGS
from strata_vllm.spec.model import Parsers

logger = init_logger(f"vllm.{__name__}")

TOOL_PARSER = "STRATA_TOOL_PARSER"  # tells every API server, before it has looked at its own arguments
# vLLM puts each outside the one before it, so the key is checked before a body is read.
_MIDDLEWARE = ("strata_vllm.api.gateway.Gateway", "strata_vllm.api.keys.RequireKey")


def accept_any_model_name(args: argparse.Namespace) -> None:
    """Call it while `served_model_name` is still the user's."""
    if not args.served_model_name:
        os.environ.setdefault("VLLM_SKIP_MODEL_NAME_VALIDATION", "1")


def set_server_defaults(args: argparse.Namespace, family: Parsers) -> None:
    """Call it once `model` is a folder."""
    args.middleware = [*_MIDDLEWARE, *args.middleware]
    args.enable_prompt_tokens_details = args.enable_prompt_tokens_details is not False
    if args.skip_tokenizer_init:
        return
    template = _chat_template(args)
    args.additional_config = args.additional_config | {OPENINGS: openings(template)}

    args.tool_call_parser = args.tool_call_parser or parsers.tool_parser(template, family)
    args.enable_auto_tool_choice = args.tool_call_parser.lower() != "none"
    if not args.enable_auto_tool_choice:
        args.tool_call_parser = None
    os.environ[TOOL_PARSER] = args.tool_call_parser or ""

    if args.reasoning_parser is None:
        named = args.structured_outputs_config.reasoning_parser
        args.reasoning_parser = named or parsers.reasoning_parser(template, family)
    logger.info(
        "Parsers: %s for tool calls, %s for reasoning.",
        args.tool_call_parser or "none",
        args.reasoning_parser or "none",
    )
    if family.must_be_told_of_thinking:
        args.default_chat_template_kwargs = {"enable_thinking": False} | (args.default_chat_template_kwargs or {})
    if family.efforts:
        args.reasoning_effort_map = dict(family.efforts) | (args.reasoning_effort_map or {})
    elif parsers.always_reasons(template):  # `none` would only stop the parser, and thoughts would pass for the answer
        args.reasoning_effort_map = {"none": "minimal"} | (args.reasoning_effort_map or {})


def _chat_template(args: argparse.Namespace) -> str:
    """The one for requests with tools. vLLM wants its parsers named before it loads the tokenizer."""

    def read(name: str) -> str:
        source, revision = args.tokenizer or args.model, args.tokenizer_revision
        path = cached_file(source, name, revision=revision, _raise_exceptions_for_missing_entries=False)
        return Path(path).read_text(encoding="utf-8") if path else ""

    if args.chat_template:
        return load_chat_template(args.chat_template)
    if template := read("additional_chat_templates/tool_use.jinja") or read("chat_template.jinja"):
        return template
    configs = (json.loads(read(name) or "{}") for name in ("tokenizer_config.json", "chat_template.json"))
    found = next(filter(None, (config.get("chat_template") for config in configs)), "")
    if isinstance(found, list):
        named = {each["name"]: each["template"] for each in found}
        return named.get("tool_use") or named.get("default", "")
    return found
