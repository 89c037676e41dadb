"""Whether to draft with an MTP block, and what that makes of vLLM's speculative settings."""

from typing import Any

from vllm.logger import init_logger

from strata_vllm.drafting.method import METHOD
from strata_vllm.errors import StrataError
from strata_vllm.launch.finding.draft import where_to_get_one, with_draft
from strata_vllm.launch.settings import Settings
from strata_vllm.models.common.checkpoint import Checkpoint

logger = init_logger(f"vllm.{__name__}")


def adopt_speculative_config(args: Any, settings: Settings) -> Settings:
    """vLLM's own way to ask for MTP becomes Strata's flags. Any other method stays as the user gave it."""
    given = {name.replace("-", "_"): value for name, value in (args.speculative_config or {}).items()}
    shorthand = {"method": "spec_method", "model": "spec_model", "num_speculative_tokens": "spec_tokens"}
    given |= {name: value for name, flag in shorthand.items() if (value := getattr(args, flag, None)) is not None}
    if not given:
        return settings
    if settings.mtp not in ("auto", "off") or settings.draft_tokens or settings.draft_min_p:
        raise StrataError("--speculative-config and Strata's own drafting flags both set the drafts. Leave one out.")
    ours: dict[str, Any] = {"mtp": "off"}
    if str(given.get("method")).endswith("mtp"):
        if extra := given.keys() - shorthand.keys():
            raise StrataError(f"--speculative-config: {min(extra)} does not work with Strata's MTP. Leave it out.")
        if settings.mtp == "off":
            raise StrataError("--speculative-config asks for MTP, which --strata-mtp turns off. Leave one out.")
        ours = {"mtp": given.get("model", "auto"), "draft_tokens": given.get("num_speculative_tokens", 1)}
        args.speculative_config = args.spec_method = args.spec_model = args.spec_tokens = None
    return settings.model_copy(update=Settings.parse(ours).model_dump(exclude_unset=True))


def find_draft(checkpoint: Checkpoint, settings: Settings) -> Checkpoint:
    """The checkpoint with its draft, if it has one and the flags allow it."""
    if settings.draft_source == "off":
        return checkpoint
    drafted = with_draft(checkpoint, settings.mtp)
    advice = None if drafted.draft else where_to_get_one(checkpoint)
    if drafted.draft is None and _is_asked_for(settings):
        raise StrataError(
            f"Drafts were asked for, but {checkpoint.path} has no MTP block that Strata can run. "
            f"{advice or 'Ask for no drafts.'}"
        )
    if advice:
        logger.warning("Replies are slower than they could be, since this model has no MTP draft. %s", advice)
    return drafted


def required_draft(checkpoint: Checkpoint, settings: Settings) -> Checkpoint:
    """The checkpoint with its draft only if it would not start without."""
    return find_draft(checkpoint, settings) if _is_asked_for(settings) else checkpoint


def use_draft(args: Any, drafted: Checkpoint, most: int) -> None:
    assert drafted.draft is not None
    if args.use_replayssm:
        raise StrataError(
            "--use-replayssm does not work with Strata's drafts, which keep a state each. Leave it out, or add "
            "--strata-mtp off."
        )
    logger.info("Drafting up to %d tokens with the MTP block of %s.", most, drafted.draft.path)
    args.speculative_config = {"method": METHOD, "num_speculative_tokens": most}


def _is_asked_for(settings: Settings) -> bool:
    return settings.mtp != "auto" or settings.draft_tokens is not None
