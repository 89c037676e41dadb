"""Turns a plan, or a split with no GPU, into each worker's assignment."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from strata_placement.cost.calibration import ENGINE_RAM, STAGE_RAM
from strata_placement.errors import PlanError
from strata_placement.model import Model
from strata_placement.plan import Plan, Role
from strata_placement.problem import check_split
from strata_placement.sizes import format_size
from strata_vllm.device.cards import Card
from strata_vllm.errors import StrataError
from strata_vllm.launch.host_budgets import default_threads, ram_budget
from strata_vllm.launch.settings import Settings
from strata_vllm.models.common.checkpoint import Checkpoint
from strata_vllm.models.common.layer_sizes import describe_model
from strata_vllm.spec.launch import AssignedCard, Assignment


def assign_whole(checkpoint: Checkpoint, settings: Settings, card: Card | None) -> list[Assignment]:
    own = AssignedCard(card, settings.cap, settings.reserve) if card else None
    return [Assignment(own, 0, checkpoint.config["num_hidden_layers"], checkpoint.dense_bytes)]


def assign_plan(plan: Plan, checkpoint: Checkpoint, settings: Settings, cards: Sequence[Card]) -> list[Assignment]:
    by_index, assignments = {card.index: card for card in cards}, []
    for index, stage in enumerate(plan.stages):
        roles: list[Role] = [stage, *(helper for helper in plan.helpers if helper.stage == index)]
        devices = list(dict.fromkeys(role.card.index for role in roles))
        own, *helpers = (
            AssignedCard(
                replace(by_index[card.index], entry=card.position if card.is_shared else None),
                cap=card.budget if card.is_capped else None,
                reserve=card.reserve,
                device_index=devices.index(card.index),
            )
            for card in (role.card for role in roles)
        )
        layers = stage.layers
        assignments.append(Assignment(own, layers.start, layers.stop, stage.ledger.dense, helpers=tuple(helpers)))
    if len(assignments) == 1:
        return assignments
    return _share_host(assignments, describe_model(checkpoint), checkpoint, settings, plan.cpu_threads)


def assign_split(split: Sequence[int], checkpoint: Checkpoint, settings: Settings) -> list[Assignment]:
    """With no GPU."""
    model = describe_model(checkpoint)
    num_layers = len(model.layers)
    try:
        check_split(split, num_layers)
    except PlanError as error:
        raise StrataError(str(error)) from error
    assignments = []
    for first, end in pairwise((0, *split, num_layers)):
        dense = [layer.dense for layer in model.layers[first:end]]
        if end == num_layers:
            dense += [model.head, *([model.draft.dense] if model.draft else [])]
        assignments.append(Assignment(None, first, end, sum(weights.num_bytes for weights in dense)))
    return _share_host(assignments, model, checkpoint, settings, settings.cpu_threads or default_threads(False))


def _share_host(
    stages: Sequence[Assignment], model: Model, checkpoint: Checkpoint, settings: Settings, num_threads: int
) -> list[Assignment]:
    experts = [
        [layer.experts.num_bytes for layer in model.layers[each.first_layer : each.end_layer]] for each in stages
    ]
    for index, sizes in enumerate(experts):
        if not any(sizes):
            raise StrataError(f"No layer of {stages[index].describe(index)} has experts. Change --strata-split.")
    embeddings = [model.embedding_bytes] + [0] * (len(stages) - 1)
    if model.draft:
        experts[-1].append(model.draft.experts.num_bytes)
        embeddings[-1] = model.embedding_bytes
    # No worker has started yet, so what they will take is still counted as available.
    processes = ENGINE_RAM + (len(stages) - 1) * STAGE_RAM + (0 if stages[0].card else checkpoint.dense_bytes)
    total, least = ram_budget(checkpoint, settings, processes), sum(map(max, experts))
    if settings.ram is not None and settings.ram < least:
        raise StrataError(
            f"--strata-ram is {format_size(settings.ram)}, but each stage needs room for a layer of its experts, "
            f"which takes {format_size(least)} in all. Raise it."
        )
    budgets = [None] * len(stages) if total is None else share_ram(total, experts, embeddings)
    shares = share_threads(num_threads, len(stages))
    return [
        replace(stage, cpu_threads=num_threads, shared_cpu_threads=share, ram_budget=budget)
        for stage, share, budget in zip(stages, shares, budgets, strict=True)
    ]


def share_ram(total: int, experts: Sequence[Sequence[int]], embeddings: Sequence[int]) -> list[int | None]:
    """A stage needs its embedding and its largest layer. Of its other experts, each gets room for a like share."""
    floors = [embedding + max(sizes) for embedding, sizes in zip(embeddings, experts, strict=True)]
    rests = [sum(sizes) - max(sizes) for sizes in experts]
    share = max(0, total - sum(floors)) / max(1, sum(rests))
    return [
        floor + int(share * rest) if rest and share < 1 else None for floor, rest in zip(floors, rests, strict=True)
    ]


def share_threads(num_threads: int, num_stages: int) -> list[int]:
    return [max(1, (num_threads + index) // num_stages) for index in range(num_stages)]
