"""Finds the model that vLLM's arguments name, and points them at what was found."""

from functools import partial
from typing import Any

from strata_placement.model import longest_context
from strata_vllm.errors import StrataError
from strata_vllm.launch import drafting, fit, planning
from strata_vllm.launch.finding.locate import open_checkpoint
from strata_vllm.launch.settings import CHECKPOINT_KEY, DRAFT_KEY, Settings
from strata_vllm.models.common.checkpoint import Checkpoint
from strata_vllm.models.common.handover import hand_over_checkpoint, take_over_checkpoint
from strata_vllm.models.common.overriding import with_overrides

FILES_KEY = "strata_files"  # beside CHECKPOINT_KEY: the open files, for the server's other processes


def open_model(args: Any, settings: Settings) -> Checkpoint:
    checkpoint = open_checkpoint(
        args.model,
        mtp=settings.mtp if settings.may_draft else "off",
        revision=args.revision,
        token=args.hf_token,
        download_dir=args.download_dir,
        check=partial(_check_before_download, args, settings),
    )
    return _as_asked(args, checkpoint)


def set_model(args: Any, checkpoint: Checkpoint, settings: Settings) -> None:
    args.served_model_name = args.served_model_name or [args.model]
    args.additional_config = args.additional_config | {
        CHECKPOINT_KEY: str(checkpoint.path),
        DRAFT_KEY: str(checkpoint.draft.path) if checkpoint.draft else "off",
        FILES_KEY: hand_over_checkpoint(checkpoint, args.hf_overrides if checkpoint.overrides else None),
    }
    args.quantization, args.language_model_only, args.revision = "strata", True, None
    args.hf_overrides = checkpoint.overrides or args.hf_overrides
    if checkpoint.gguf:
        args.model, args.load_format = str(checkpoint.gguf.write_model_folder(settings.state_dir)), "strata_gguf"
    else:
        args.model, args.load_format = str(checkpoint.path), "strata_safetensors"


def reopen_model(additional_config: dict[str, Any], wants_draft: bool) -> Checkpoint:
    """What `set_model` was given, in any of the server's processes."""
    return take_over_checkpoint(additional_config[FILES_KEY], wants_draft)


def _as_asked(args: Any, checkpoint: Checkpoint) -> Checkpoint:
    if callable(args.hf_overrides):  # only vLLM can tell what it does
        return checkpoint
    checkpoint = with_overrides(checkpoint, args.hf_overrides)
    longest = longest_context(checkpoint.config)
    if longest and (args.max_model_len or 0) > longest:  # vLLM can be told to allow it, and then reads past its tables
        raise StrataError(
            f"--max-model-len is {args.max_model_len:,}, but the model's context is {longest:,}. Lower it, or stretch "
            """the context with YaRN: --hf-overrides '{"rope_parameters": {"rope_type": "yarn", "factor": 4}}'"""
        )
    return checkpoint


def _check_before_download(args: Any, settings: Settings, headers: Checkpoint) -> None:
    """What would be refused once the files are here."""
    checkpoint, cards = _as_asked(args, headers), fit.offered_cards(settings)
    drafted = drafting.required_draft(checkpoint, settings)
    fit.check_host(drafted, settings, has_gpu=bool(cards))
    if len(cards) > 1:
        fit.check_dtype(args)
        planning.check_plan(args, drafted, settings, cards)
    elif cards:
        fit.check_card(cards[0], drafted, settings, args)
