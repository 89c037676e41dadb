"""Plan the sample rigs, compare predictions with the measured runs, and time the search and the command."""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from benchmarks.planning.sample_rigs import GPUS, H200, PACK_OF, RUNS, named_rig, random_rig, read_model, write_headers
from strata_placement.errors import PlanError
from strata_placement.model import Model
from strata_placement.options import MOST_CARDS, PlanOptions
from strata_placement.planner import make_plan
from strata_placement.rig import Rig
from strata_placement.rig_file import format_rig
from strata_vllm.launch.settings import Settings

SEARCH_SECONDS, COMMAND_SECONDS = 2.0, 5.0  # the targets
OPTIONS = PlanOptions(max_model_len=32768, max_num_seqs=1)


def print_plans(models: dict[str, Model]) -> None:
    print(f"{'rig':23}{'decode':>7}{'prefill':>9}{'chunk':>8}{'drafts':>7}  plan")
    for name, pack in PACK_OF.items():
        try:
            plan = make_plan(models[pack], named_rig(name), OPTIONS)
        except PlanError as error:
            print(f"{name:23}{error}")
            continue
        assert plan.predicted is not None
        speeds = f"{plan.predicted.decode_tps:7.1f}{plan.predicted.prefill_tps:9,.0f}"
        print(f"{name:23}{speeds}{plan.prefill_chunk:8,}{plan.draft_tokens:7}  {plan.summary}")


def print_calibration(models: dict[str, Model]) -> None:
    print(f"\n{'predicted / measured':26}{'slots':>18}{'decode':>18}{'prefill':>18}")
    for run in RUNS:
        settings = Settings.parse({"gpus": f"0:{run.cap}", "cpu_share": run.cpu_share, "mtp": "off"})
        options = settings.for_planner(None, None, "auto")
        plan = make_plan(models[run.pack], H200, options)
        assert plan.predicted is not None
        predicted = plan.stages[0].working_slots, round(plan.predicted.decode_tps, 1), round(plan.predicted.prefill_tps)
        measured = (f"{figure:,}" if figure else "-" for figure in (run.slots, run.decode_tps, run.prefill_tps))
        cells = (f"{ours:,} / {theirs}" for ours, theirs in zip(predicted, measured, strict=True))
        print(f"{f'{run.pack}, {run.cap}, CPU {run.cpu_share}':26}{''.join(f'{cell:>18}' for cell in cells)}")


def hard_rigs(count: int) -> list[Rig]:
    """Eight cards, every one of which could take any role."""
    generator, able = random.Random(0), [gpu for gpu in GPUS.values() if gpu.capability >= (8, 0)]
    rigs = [random_rig(generator, MOST_CARDS) for _ in range(count)]
    return [
        replace(rig, gpus=tuple(replace(generator.choice(able), link_gbps=gpu.link_gbps) for gpu in rig.gpus))
        for rig in rigs
    ]


def time_search(model: Model, rig: Rig) -> float:
    start = time.perf_counter()
    make_plan(model, rig, OPTIONS)
    return time.perf_counter() - start


def time_command(pack: Path, rig: Rig) -> float:
    rig_file = pack.with_name("rig.toml")
    rig_file.write_text(format_rig(rig))
    start = time.perf_counter()
    command = [sys.executable, "-m", "strata_vllm.cli", "plan", str(pack), "--rig", str(rig_file)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rigs", type=int, default=10, help="random rigs of eight cards to time; default: %(default)s")
    args = parser.parse_args()
    if args.rigs < 1:
        parser.error("--rigs is at least 1")
    with tempfile.TemporaryDirectory() as folder:
        packs = {pack: write_headers(Path(folder), pack) for pack in sorted(set(PACK_OF.values()))}
        models = {pack: read_model(path) for pack, path in packs.items()}
        print_plans(models)
        print_calibration(models)
        rigs = hard_rigs(args.rigs)
        searches = sorted(time_search(model, rig) for rig in rigs for model in models.values())
        pair, eight = (time_command(packs["q4_k_xl"], rig) for rig in (named_rig("tight-pair"), rigs[0]))
    print(f"\nSearch, 8 cards: median {searches[len(searches) // 2]:.2f} s, longest {searches[-1]:.2f} s", end=" ")
    print(f"(target: {SEARCH_SECONDS:g} s)")
    print(f"strata plan: {pair:.2f} s with 2 cards, {eight:.2f} s with 8 (target: {COMMAND_SECONDS:g} s)")
    return 0 if searches[-1] < SEARCH_SECONDS and max(pair, eight) < COMMAND_SECONDS else 1


if __name__ == "__main__":
    raise SystemExit(main())
