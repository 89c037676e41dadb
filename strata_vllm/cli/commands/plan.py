"""Show where a model would go on this machine's cards, or on a rig file's, and the predicted speed."""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

from strata_placement.model import Model
from strata_placement.options import MOST_DRAFT_TOKENS, PlanOptions
from strata_placement.overrides import parse_options
from strata_placement.rig_file import read_rig
from strata_vllm.errors import StrataError
from strata_vllm.launch.settings import Settings

_FLAGS = {
    "--strata-gpus": ("GPU[:CAP],...", "The cards that may be used, by index or UUID. Without this, all."),
    "--strata-split": ("auto|K1,K2", "The first layer of each stage after the first."),
    "--strata-gpu-order": ("auto|as-given", "Whether the stages keep the order in which their cards are listed."),
    "--strata-helpers": ("auto|none|GPU,...", "The cards that hold and compute experts for a stage."),
    "--strata-workload": ("chat|agent|batch", "The mix of prompt and reply to plan for. Without this, chat."),
    "--strata-reserve": ("SIZE[,...]", "VRAM to keep free: one size, or one for each card. Without this, 700MiB."),
    "--strata-ram": ("auto|SIZE", "The most RAM for weights."),
    "--strata-cpu-share": ("auto|F", "The share of missed experts that the CPU computes."),
    "--strata-cpu-threads": ("auto|N", "Threads that compute experts."),
    "--strata-mtp": (
        "auto|off|PATH|REPO[:QUANT]",
        "The MTP block that drafts tokens. With auto, it is used if it pays.",
    ),
    "--strata-draft-tokens": ("auto|N", f"Drafts in each step, from 0 to {MOST_DRAFT_TOKENS}."),
    "--max-model-len": ("auto|N", "The context that must fit. Without this, the workload's."),
    "--max-num-seqs": ("N", "The most requests at once. Without this, 16."),
    "--kv-cache-dtype": ("auto|fp8", "With fp8, KV takes half the room."),
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="As for `vllm serve`. Only its headers are read.")
    parser.add_argument("--rig", metavar="FILE", type=Path, help="The machine to plan for. Without this, this one.")
    parser.add_argument("--json", action="store_true", help="Print JSON instead of the table.")
    for flag, (metavar, text) in _FLAGS.items():
        parser.add_argument(flag, dest=_option_name(flag), metavar=metavar, help=text)
    parser.add_argument("--hf-overrides", metavar="JSON", help="Changes to the model's config, such as YaRN.")
    parser.add_argument(
        "--strata-state-dir",
        metavar="FOLDER",
        help="Keep the plan in this folder, and hold to it while it stands. Without this, nothing is saved.",
    )


def run(args: argparse.Namespace) -> None:
    from strata_placement.planner import make_plan
    from strata_placement.report.as_json import plan_as_json
    from strata_placement.report.table import format_plan
    from strata_vllm.launch.probing.rig import among_visible, disk_folder, probe_rig, with_model_in_ram

    options = parse_options({name: getattr(args, name) for name in map(_option_name, _FLAGS)})
    settings = Settings.parse({"state_dir": args.strata_state_dir})
    if args.rig:
        rig = read_rig(args.rig.expanduser())
    else:
        rig = probe_rig(disk_folder(Path(os.path.expanduser(args.model))))
        options = among_visible(rig, options)
    model, files = _read_model(args.model, options, _parse_overrides(args.hf_overrides))
    rig = rig if args.rig else with_model_in_ram(rig, files)
    # This machine's saved plan says nothing about another rig.
    is_saved = args.strata_state_dir is not None
    plan = make_plan(model, rig, options, settings.state_dir if is_saved or not args.rig else None, saves=is_saved)
    for warning in plan.warnings:
        print(f"Warning: {warning}", file=sys.stderr)
    print(json.dumps(plan_as_json(plan), indent=2) if args.json else format_plan(plan))


def _option_name(flag: str) -> str:
    return flag.removeprefix("--").removeprefix("strata-").replace("-", "_")


def _parse_overrides(text: str | None) -> Any:
    try:
        return json.loads(text) if text else None
    except (ValueError, RecursionError) as error:
        raise StrataError(f"--hf-overrides is not valid JSON: {error}. Put it in single quotes.") from error


def _read_model(name: str, options: PlanOptions, overrides: Any = None) -> tuple[Model, set[Path]]:
    """With its GGUF files, if they are on this machine."""
    from strata_vllm.launch.finding.draft import with_draft
    from strata_vllm.launch.finding.locate import previewing
    from strata_vllm.models.common.layer_sizes import describe_model
    from strata_vllm.models.common.overriding import with_overrides

    mtp = options.mtp if options.draft_tokens != 0 else "off"
    with previewing(name, mtp) as preview:
        checkpoint = with_draft(with_overrides(preview.checkpoint, overrides), mtp)
        model = describe_model(checkpoint)
    return model, {path for path in checkpoint.gguf_paths if os.path.exists(str(path))}  # a stand-in's name is gone
