"""Finds the model that vLLM's arguments name, and points them at what was found."""

from typing import Any

from strata_vllm.checkpoint import Checkpoint, open_checkpoint
from strata_vllm.checkpoint.handover import hand_over_checkpoint, take_over_checkpoint
from strata_vllm.options.settings import CHECKPOINT_KEY, DRAFT_KEY, Settings

FILES_KEY = "strata_files"  # beside CHECKPOINT_KEY: the open files, for the server's other processes


def open_model(args: Any, settings: Settings) -> Checkpoint:
    return open_checkpoint(
        args.model,
        revision=args.revision,
        token=args.hf_token,
        download_dir=args.download_dir,
        downloads_draft=settings.may_draft and settings.mtp == "auto",
    )


def set_model(args: Any, checkpoint: Checkpoint, settings: Settings) -> None:
    args.served_model_name = args.served_model_name or [args.model]
    args.additional_config = args.additional_config | {
        CHECKPOINT_KEY: str(checkpoint.path),
        DRAFT_KEY: str(checkpoint.draft.path) if checkpoint.draft else "off",
        FILES_KEY: hand_over_checkpoint(checkpoint),
    }
    args.quantization, args.language_model_only, args.revision = "strata", True, None
    if checkpoint.gguf:
        args.model, args.load_format = str(checkpoint.gguf.write_model_folder(settings.state_dir)), "strata_gguf"
    else:
        args.model, args.load_format = str(checkpoint.path), "strata_safetensors"


def reopen_model(additional_config: dict[str, Any], wants_draft: bool = True) -> Checkpoint:
    """What `set_model` was given, in any of the server's processes."""
    return take_over_checkpoint(additional_config[FILES_KEY], wants_draft)
