"""Show where a model would go on this machine's cards, or on others, and the predicted speed."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from strata_placement import catalog
from strata_placement.errors import PlanError
from strata_placement.model import Model
from strata_placement.options import PlanOptions
from strata_placement.plan import Plan
from strata_placement.rig import Cluster, Rig
from strata_placement.rig_file import read_rig
from strata_placement.sizes import parse_size
from strata_vllm.errors import StrataError
from strata_vllm.launch.replicas import count_local
from strata_vllm.launch.settings import Limits, Settings

if TYPE_CHECKING:  # every command's module is imported for `strata --help`
    from strata_placement.report.quants import Quant
    from strata_vllm.launch.finding.quants import Offered
    from strata_vllm.models.common.checkpoint import Checkpoint


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="As for `vllm serve`. Only headers are read. A repository of GGUF files with no quant has them listed.",
    )
    parser.add_argument("--rig", metavar="FILE", type=Path, help="The machines to plan for. Without this, this one.")
    parser.add_argument(
        "--gpu", metavar="NAME", action="append", help="Instead, a PC with this card, such as 3090. Repeat it for more."
    )
    parser.add_argument("--ram", metavar="SIZE", help="That PC's RAM. Without this, 64GiB.")
    parser.add_argument("--json", action="store_true", help="Print JSON instead of the table.")
    Settings.add_to(parser, only_planned=True)
    Limits.add_to(parser)
    parser.add_argument("--data-parallel-size", metavar="N", type=int, default=1, help="Plan this many replicas.")
    parser.add_argument("--hf-overrides", metavar="JSON", help="Changes to the model's config, such as YaRN.")
    parser.add_argument(
        "--strata-state-dir",
        metavar="FOLDER",
        help="Keep the plan in this folder, and hold to it while it stands. Without this, nothing is saved.",
    )


def run(args: argparse.Namespace) -> None:
    from strata_placement.report.quants import format_quants, quants_as_json
    from strata_vllm.launch.finding.draft import with_draft
    from strata_vllm.launch.finding.locate import previewing
    from strata_vllm.launch.finding.quants import each_quant
    from strata_vllm.launch.finding.tower import with_tower
    from strata_vllm.launch.planning import Planner
    from strata_vllm.models.common.overriding import with_overrides

    settings, overrides = Settings.parse(Settings.given_in(args)), _parse_overrides(args.hf_overrides)
    options = settings.for_planner(**dict(Limits.parse(Limits.given_in(args))))
    count = count_local(args.data_parallel_size, 1)
    with ExitStack() as stack:
        machine = _described_machine(args) or stack.enter_context(
            closing(Planner(options, Path(os.path.expanduser(args.model)), count))
        )

        def plan(found: "Checkpoint", saves: bool = False) -> tuple[Model, list[Plan]]:
            checkpoint = with_draft(with_overrides(found, overrides), settings.draft_source)
            if isinstance(machine, Planner):
                return checkpoint.spec, machine.plans(checkpoint, checkpoint.spec, settings.state_dir, saves)
            state_dir = settings.state_dir if saves else None  # this machine's saved plan says nothing about another
            return checkpoint.spec, _plan_for_file(checkpoint.spec, machine, options, count, state_dir)

        if quants := list(_plan_each(each_quant(args.model, settings.draft_source), plan)):
            print(
                json.dumps(quants_as_json(args.model, quants), indent=2)
                if args.json
                else format_quants(args.model, quants)
            )
            return
        preview = stack.enter_context(previewing(args.model, settings.draft_source, mmproj=settings.mmproj))
        found = with_tower(preview.checkpoint, settings.mmproj, settings.picture_tokens)
        _, plans = plan(found, saves=args.strata_state_dir is not None)
    _print_plans(plans, args.json)


def _described_machine(args: argparse.Namespace) -> Rig | Cluster | None:
    if args.rig and (args.gpu or args.ram):
        raise StrataError("--rig describes the cards and the RAM. Leave out either it, or --gpu and --ram.")
    if args.ram and not args.gpu:
        raise StrataError("--ram is for the PC that --gpu describes. For this machine, give --strata-ram.")
    if not args.gpu:
        return read_rig(args.rig.expanduser()) if args.rig else None
    try:
        ram = parse_size(args.ram) if args.ram else catalog.USUAL_RAM
    except ValueError as error:
        raise StrataError(f"--ram: {error}") from error
    rig = catalog.shoppers_rig(args.gpu, ram)
    print(catalog.assumptions(rig), file=sys.stderr)
    return rig


def _plan_each(
    offers: Iterable["Offered"], plan: Callable[["Checkpoint"], tuple[Model, list[Plan]]]
) -> Iterator["Quant"]:
    from strata_placement.report.quants import Quant
    from strata_vllm.formats.hub import HubError

    for offer in offers:
        try:
            model, plans = plan(offer.preview())
        except HubError:
            raise
        except (StrataError, PlanError) as error:
            yield Quant(offer.name, offer.file_bytes, None, str(error))
            continue
        if len(plans) > 1 or plans[0].nodes:
            raise StrataError("Quants are listed for one replica on one machine. Name a quant after a colon.")
        yield Quant(offer.name, offer.file_bytes, (model, plans[0]))


def _print_plans(plans: list[Plan], as_json: bool) -> None:
    from strata_placement.report.as_json import plan_as_json
    from strata_placement.report.table import format_plan

    for warning in (warning for plan in plans for warning in plan.warnings):
        print(f"Warning: {warning}", file=sys.stderr)
    if as_json:
        described = list(map(plan_as_json, plans))
        print(json.dumps(described if len(plans) > 1 else described[0], indent=2))
    else:
        print(*map(format_plan, plans), sep="\n\n")


def _plan_for_file(
    model: Model, machine: Rig | Cluster, options: PlanOptions, num_replicas: int, state_dir: Path | None
) -> list[Plan]:
    from strata_placement.planner import make_cluster_plan, make_replica_plans

    if not isinstance(machine, Cluster):
        return make_replica_plans(model, machine, options, num_replicas, state_dir)
    count = count_local(num_replicas, len(machine.rigs))
    if num_replicas == 1:
        return [make_cluster_plan(model, machine, [options] * len(machine.rigs), state_dir)]
    return [plan for rig in machine.rigs for plan in make_replica_plans(model, rig, options, count)]


def _parse_overrides(text: str | None) -> Any:
    try:
        return json.loads(text) if text else None
    except (ValueError, RecursionError) as error:
        raise StrataError(f"--hf-overrides is not valid JSON: {error}. Put it in single quotes.") from error
