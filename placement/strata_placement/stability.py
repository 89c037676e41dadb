"""Whether a saved plan still stands. Probes are noisy, and a plan that follows their noise changes for nothing."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from strata_placement.cards import Card
from strata_placement.cost.forecast import Forecast
from strata_placement.cost.tables import Tables
from strata_placement.layouts import Layouts
from strata_placement.ledger import LARGEST_CHUNK
from strata_placement.plan import Plan
from strata_placement.problem import Problem
from strata_placement.report.refusal import shortfalls
from strata_placement.saved_plan import SavedCard, SavedPlan, SavedStage

TOLERANCE = 0.1  # how much slower than the best a saved plan may be
CHUNK_GROWTH = 1.5
VRAM_NOISE = 1.15  # a larger ratio means another version of the card


class Outdated(Exception):
    """The message is the cause."""


def record(plan: Plan, problem: Problem) -> SavedPlan:
    stages = tuple(
        SavedStage(
            card=SavedCard.of(stage.card),
            num_layers=len(stage.layers),
            helpers=tuple(SavedCard.of(helper.card) for helper in plan.helpers if helper.stage == index),
        )
        for index, stage in enumerate(plan.stages)
    )
    return SavedPlan(
        version=1,
        overrides=_overrides(problem),
        stages=stages,
        prefill_chunk=plan.prefill_chunk,
        draft_tokens=plan.draft_tokens,
    )


def revive(saved: SavedPlan, tables: Tables, best_seconds: float) -> Forecast:
    """The saved plan on today's cards. Raises Outdated if it is not to be kept."""
    problem = tables.problem
    for flag, value in _overrides(problem).items():
        if saved.overrides.get(flag) != value:
            raise Outdated(f"{flag} has changed.")
    forecast = Forecast(tables, _layout(saved, problem), keeps_chunk=True)
    if lacking := shortfalls(forecast):
        raise Outdated(f"it no longer fits. {' '.join(lacking)}")
    if (seconds := forecast.weighed_seconds[0]) > (1 + TOLERANCE) * best_seconds:
        raise Outdated(
            f"a request would now take {seconds:.2f} s, {seconds / best_seconds - 1:.0%} more than with the best plan."
        )
    if len(saved.stages) == 1:  # only memory limits its chunk, and a longer prompt than the workload's would gain
        unlimited = Forecast(tables, forecast.stages.layouts._replace(chunk=np.array([[LARGEST_CHUNK]])))
        if unlimited.memory.chunk[0, 0] > CHUNK_GROWTH * saved.prefill_chunk:
            raise Outdated("memory now allows a much longer prompt chunk.")
    return forecast


def _overrides(problem: Problem) -> dict[str, str]:
    """The flags that rule layouts out. Those that only change sizes and speeds are judged by their effect."""
    options, counts = problem.options, problem.draft_counts
    return {
        "--strata-split": _listed(options.split),
        "--strata-gpu-order": "as-given" if options.keeps_order else "auto",
        "--strata-helpers": _listed(options.helpers),
        "The MTP draft or --strata-draft-tokens": _listed(counts),
    }


def _listed(values: Sequence[object] | None) -> str:
    return "auto" if values is None else ",".join(map(str, values)) or "none"


def _layout(saved: SavedPlan, problem: Problem) -> Layouts:
    if (problem.nodes or problem.replica) and len(saved.stages) not in problem.stage_counts:
        raise Outdated("it cannot have that many stages now.")
    nodes = [index * len(problem.machines) // len(saved.stages) for index in range(len(saved.stages))]
    wanted = [
        (card, node) for each, node in zip(saved.stages, nodes, strict=True) for card in (each.card, *each.helpers)
    ]
    found = _find_cards(wanted, problem.cards)
    cards, helpers, remaining = [], [], iter(found)
    for stage in saved.stages:
        cards.append(next(remaining))
        helpers.append(list(itertools.islice(remaining, len(stage.helpers))))
    bounds = list(itertools.accumulate((stage.num_layers for stage in saved.stages), initial=0))
    _check_roles(problem, cards, [*itertools.chain(*helpers)])
    counts = (*problem.draft_counts, *problem.overlapped_counts(len(saved.stages)))
    if saved.draft_tokens not in counts or problem.options.split not in (None, tuple(bounds[1:-1])):
        raise Outdated("it does not follow the flags.")
    pools = [sum(1 << card for card in pool) for pool in helpers]
    return Layouts(*(np.array([row]) for row in (cards, bounds, pools, [saved.draft_tokens], [saved.prefill_chunk])))


def _check_roles(problem: Problem, stages: list[int], helpers: list[int]) -> None:
    for index, card in enumerate(problem.cards):
        if problem.options_of(card).helpers is not None and card.must_help != (index in helpers):
            raise Outdated(f"the role of {card} is not what --strata-helpers asks.")
        if index in stages and (obstacle := problem.stage_obstacle(card)):
            raise Outdated(f"{card} cannot be a stage: {obstacle}.")
        if index in helpers and (obstacle := problem.helper_obstacle(card)):
            raise Outdated(f"{card} cannot be a helper: {obstacle}.")
    positions = [(problem.cards[index].node or 0, problem.cards[index].position) for index in stages]
    if problem.options.keeps_order and positions != sorted(positions):
        raise Outdated("the order of the cards has changed.")


def _find_cards(saved: list[tuple[SavedCard, int]], cards: Sequence[Card]) -> list[int]:
    """The place in `cards` of each saved card, which comes with its node. The likest are matched first."""
    matches = sorted(
        (_distance(old, card), i, j)
        for i, (old, node) in enumerate(saved)
        for j, card in enumerate(cards)
        if node == (card.node or 0) and _is_same(old, card)
    )
    found: dict[int, int] = {}
    for _, i, j in matches:
        if i not in found and j not in found.values():
            found[i] = j
    if gone := [old for i, (old, _) in enumerate(saved) if i not in found]:
        raise Outdated(f"its GPU {gone[0].gpu} ({gone[0].name!r}) was removed, swapped or left out of --strata-gpus.")
    return [found[i] for i in range(len(saved))]


def _is_same(old: SavedCard, card: Card) -> bool:
    gpu = card.gpu
    if old.uuid and gpu.uuid:
        return old.uuid == gpu.uuid
    is_same_kind = (old.name.casefold(), old.capability, old.sms) == (gpu.name.casefold(), gpu.capability, gpu.sms)
    return is_same_kind and 1 / VRAM_NOISE < old.vram_mib / gpu.vram_mib < VRAM_NOISE


def _distance(old: SavedCard, card: Card) -> tuple[int, int, bool, bool]:
    """Cards of one kind differ by link and budget. Where those are alike but for noise, their places decide."""
    link = abs(math.log2(old.link_gbps) - math.log2(card.gpu.link_gbps))
    budget = abs(math.log(old.budget_mib / max(card.budget >> 20, 1), VRAM_NOISE))
    return int(link), int(budget), old.gpu != card.index, old.entry != card.position
