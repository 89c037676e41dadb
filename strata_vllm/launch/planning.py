"""The plan for a server that has several cards to choose from."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub.constants import HF_HUB_CACHE
from vllm.logger import init_logger

from strata_placement.errors import PlanError
from strata_placement.plan import Plan
from strata_placement.planner import make_plan
from strata_placement.report.table import format_plan
from strata_placement.rig import Rig
from strata_vllm.device.cards import Card
from strata_vllm.errors import StrataError
from strata_vllm.launch.probing.apart import probe_rig_apart
from strata_vllm.launch.probing.rig import among_visible, disk_folder, with_model_in_ram
from strata_vllm.launch.settings import Settings
from strata_vllm.models.common.checkpoint import Checkpoint
from strata_vllm.models.common.layer_sizes import describe_model

logger = init_logger(f"vllm.{__name__}")


def plan_for_server(args: Any, checkpoint: Checkpoint, settings: Settings, cards: list[Card]) -> Plan | None:
    """None if the machine cannot be measured and no flag asks for several cards. `checkpoint` has its draft."""
    options = settings.placement
    try:
        rig = probe_rig_apart(cards, disk_folder(checkpoint.path))
    except StrataError as error:
        if options.gpus or options.split or options.helpers or len(options.reserve) > 1:
            raise
        logger.warning("One card serves, with no plan. %s", error)
        return None
    plan = _plan(args, checkpoint, settings, with_model_in_ram(rig, checkpoint.gguf_paths), settings.state_dir)
    for warning in filter(None, (*plan.warnings, plan.change)):
        logger.warning("%s", warning)
    logger.info("%s", format_plan(plan))
    return plan


def check_plan(args: Any, checkpoint: Checkpoint, settings: Settings, cards: list[Card]) -> None:
    """For a model that is yet to be downloaded. Nothing is saved."""
    try:
        rig = probe_rig_apart(cards, disk_folder(Path(args.download_dir or HF_HUB_CACHE).expanduser()))
    except StrataError:
        return  # `plan_for_server` says so, if it matters
    _plan(args, checkpoint, settings, rig, state_dir=None)


def _plan(args: Any, checkpoint: Checkpoint, settings: Settings, rig: Rig, state_dir: Path | None) -> Plan:
    options = replace(
        settings.placement,
        max_model_len=args.max_model_len if (args.max_model_len or 0) > 0 else None,
        max_num_seqs=args.max_num_seqs or settings.placement.max_num_seqs,
        kv_cache_dtype=args.kv_cache_dtype,
    )
    model = describe_model(checkpoint)
    if callable(args.hf_overrides) and options.max_model_len:  # it may stretch the context, which vLLM will check
        model = replace(model, config=model.config | {"max_position_embeddings": options.max_model_len})
    try:
        return make_plan(model, rig, among_visible(rig, options), state_dir)
    except PlanError as error:
        raise StrataError(str(error)) from error
