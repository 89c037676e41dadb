"""Decides how a server runs: finds its model, has it planned, and refuses what cannot work before any download."""

import os
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from huggingface_hub.constants import HF_HUB_CACHE
from vllm.logger import init_logger

from strata_placement.plan import Plan
from strata_placement.report.table import format_plan
from strata_vllm.device.cards import visible_cards
from strata_vllm.launch import drafting, plan_note
from strata_vllm.launch.backends import check_kv_type
from strata_vllm.launch.finding.locate import open_checkpoint
from strata_vllm.launch.finding.tower import with_tower
from strata_vllm.launch.needs import check_files, check_needs
from strata_vllm.launch.nodes import addresses
from strata_vllm.launch.nodes.roles import check_role
from strata_vllm.launch.nodes.together import plan_replicas_together, plan_together
from strata_vllm.launch.planning import Planner
from strata_vllm.launch.replicas import check_replicas, count_local
from strata_vllm.launch.settings import Settings
from strata_vllm.launch.unsupported import refuse_unsupported, refuse_with_gpu, refuse_with_pools, refuse_with_stages
from strata_vllm.models.common.checkpoint import Checkpoint
from strata_vllm.models.common.overriding import with_overrides

logger = init_logger(f"vllm.{__name__}")


def decide(args: Any, settings: Settings) -> tuple[Checkpoint, list[Plan]]:
    """`args` are vLLM's. Each of this machine's replicas gets a plan. The checkpoint has its draft if they use it."""
    refuse_unsupported(args)
    check_role(args, settings)
    if args.nnodes > 1:
        args.master_addr = addresses.resolve(args.master_addr)
    check_replicas(args, settings)
    check_needs(settings)
    if visible_cards():
        refuse_with_gpu(args)
    context = args.max_model_len if (args.max_model_len or 0) > 0 else None
    options = settings.for_planner(context, args.max_num_seqs, args.kv_cache_dtype)
    place = args.model if os.path.exists(os.path.expanduser(args.model)) else args.download_dir or HF_HUB_CACHE

    def as_asked(checkpoint: Checkpoint) -> Checkpoint:
        return checkpoint if callable(args.hf_overrides) else with_overrides(checkpoint, args.hf_overrides)

    def plan_for(checkpoint: Checkpoint, state_dir: Path | None) -> list[Plan]:
        spec = checkpoint.spec
        if callable(args.hf_overrides) and context:  # it may stretch the context, which vLLM will check
            spec = replace(spec, context=context)
        check_files(spec, settings)
        if spec.has_pooled_kv:
            refuse_with_pools(args, settings)
        if args.nnodes > args.data_parallel_size:
            plans = [plan_together(args, settings, checkpoint, spec, planner.offer(checkpoint, spec))]
        elif args.nnodes > 1:
            plans = plan_replicas_together(args, settings, checkpoint, spec, planner.offer(checkpoint, spec))
        else:
            plans = planner.plans(checkpoint, spec, state_dir, saves=True)
        for plan in plans:
            check_kv_type(args, spec, plan)
        if len(plans[0].stages) > 1:
            refuse_with_stages(args, settings)
        return plans

    def check_headers(headers: Checkpoint) -> None:
        if settings.mmproj != "auto":
            with_tower(headers, settings.mmproj, settings.picture_tokens)
        if args.nnodes == 1:  # several meet only once each has its files
            plan_for(drafting.required_draft(as_asked(headers), settings), state_dir=None)

    num_replicas = count_local(args.data_parallel_size, args.nnodes)
    with closing(Planner(options, Path(os.path.expanduser(place)), num_replicas)) as planner:
        found = open_checkpoint(
            args.model,
            mtp=settings.draft_source,
            mmproj=settings.mmproj,
            revision=args.revision,
            token=args.hf_token,
            download_dir=args.download_dir,
            check=check_headers,
        )
        checkpoint = drafting.find_draft(as_asked(found), settings)
        checkpoint = with_tower(checkpoint, settings.mmproj, settings.picture_tokens)
        plans = plan_for(checkpoint, settings.state_dir)
        plan_note.leave(lambda: plan_note.PlanNote(checkpoint.spec, planner.offer(checkpoint, checkpoint.spec), plans))
    for plan in plans:
        for warning in filter(None, (*plan.warnings, plan.change)):
            logger.warning("%s", warning)
        logger.info("%s", format_plan(plan))
    return checkpoint if plans[0].draft_tokens else replace(checkpoint, draft=None), plans
