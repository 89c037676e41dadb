"""The planner's entry point."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from strata_placement import kv_choice, stability
from strata_placement.cost.forecast import UNFIT, Forecast
from strata_placement.cost.tables import Tables
from strata_placement.errors import PlanError
from strata_placement.host_shares import ram_cache, share_ram
from strata_placement.ledger import WORTHWHILE_CHUNK
from strata_placement.measurements import read_measurements
from strata_placement.model import Model
from strata_placement.nodes import Holdings, cluster_problem, with_node_shares
from strata_placement.options import PlanOptions
from strata_placement.plan import Plan
from strata_placement.problem import Problem
from strata_placement.replicas import replica_problems
from strata_placement.report.describe import describe
from strata_placement.report.reasons import explain
from strata_placement.report.refusal import SHORT_CONTEXT, refusal
from strata_placement.rig import Cluster, Rig
from strata_placement.saved_plan import SavedPlan, read_saved_plan, saved_plan_path, write_saved_plan
from strata_placement.search.roles import Candidate, search
from strata_placement.without_cards import plan_without_cards

NUM_RUNNERS_UP = 3
_MOST_LOOKED_AT = 30  # to find them


def make_plan(model: Model, rig: Rig, options: PlanOptions, state_dir: Path | None = None, saves: bool = True) -> Plan:
    """The saved plan while it stands, or else the best. Raises PlanError if the options are wrong or nothing fits.

    With no `state_dir`, nothing is read or written. With `saves` false, nothing is written.
    """
    problem, warnings = Problem.of(model, rig, options), []
    try:
        problem = replace(problem, measured=read_measurements(state_dir, model) if state_dir else ())
    except PlanError as fault:
        warnings.append(f"{fault} It is ignored. `strata bench` makes a new one.")
    plan = _solve(problem, [rig], state_dir, saves)
    return replace(plan, warnings=(*warnings, *plan.warnings))


def make_cluster_plan(
    model: Model, cluster: Cluster, options: Sequence[PlanOptions], state_dir: Path | None = None, saves: bool = True
) -> Plan:
    """The same over several machines, each with its own options."""
    return _solve(cluster_problem(model, cluster, options), cluster.rigs, state_dir, saves)


def make_replica_plans(
    model: Model,
    rig: Rig,
    options: PlanOptions,
    count: int,
    state_dir: Path | None = None,
    saves: bool = True,
    shared_bytes: int = 0,
) -> list[Plan]:
    """For `count` servers on one machine. vLLM gives them one configuration, so all get as many stages and drafts as
    the one with the least VRAM. `shared_bytes` of the rig's RAM hold the model's files."""
    if count == 1:
        return [make_plan(model, rig, options, state_dir, saves)]
    problems, plans = replica_problems(model, rig, options, count, shared_bytes), dict[int, Plan]()
    for index in sorted(range(count), key=lambda each: sum(card.budget for card in problems[each].cards)):
        problem = problems[index]
        if first := next(iter(plans.values()), None):
            alike = replace(problem.options, draft_tokens=first.draft_tokens)
            problem = replace(problem, options=alike, num_stages=len(first.stages))
        try:
            plans[index] = _solve(problem.checked(), [rig], state_dir, saves)
        except PlanError as error:
            raise PlanError(f"For replica {index}, with its part of the machine: {error}") from error
    return [plans[index] for index in range(count)]


def _solve(problem: Problem, rigs: Sequence[Rig], state_dir: Path | None, saves: bool) -> Plan:
    model, options = problem.model, problem.options
    if not problem.cards:
        return with_node_shares(plan_without_cards(problem), problem)
    forecast, candidates = _best(problem)
    if paged_problem := kv_choice.propose(forecast, _with_most_drafts(describe(forecast), forecast)):
        paged = _best(paged_problem)
        forecast, candidates = paged if kv_choice.prefers(paged[0], forecast) else (forecast, candidates)
    tables = forecast.stages.tables
    if candidates[0].score >= UNFIT:
        if options.max_model_len or problem.context <= SHORT_CONTEXT:
            raise refusal(forecast)
        plan = _solve(replace(problem, options=replace(options, max_model_len=SHORT_CONTEXT)), rigs, state_dir, saves)
        warning = f"The workload's {problem.context:,} tokens do not fit, so the plan is for {SHORT_CONTEXT:,}."
        return replace(plan, warnings=(warning, *plan.warnings))
    if state_dir is None:
        return _explained(forecast, candidates, rigs)

    path, change, notes = saved_plan_path(state_dir, model, problem.variant), None, []
    saved, warnings = _read(path, model, saves)
    if saved:
        try:
            forecast, saves = stability.revive(saved, tables, forecast.weighed_seconds[0]), False
            notes.append(f"The saved plan is kept: it fits, and is within {stability.TOLERANCE:.0%} of the best.")
        except stability.Outdated as cause:
            change = f"The saved plan is replaced: {cause}"
            notes.append(change)
    plan = _explained(forecast, candidates, rigs)
    if saves:
        try:
            write_saved_plan(path, stability.record(describe(forecast), problem))
        except OSError as error:
            warnings.append(f"The plan cannot be saved to {path}: {error.strerror}. Check --strata-state-dir.")
    return replace(plan, reasons=(*notes, *plan.reasons), change=change, warnings=tuple(warnings))


def _best(problem: Problem) -> tuple[Forecast, Sequence[Candidate]]:
    tables = Tables(problem)
    candidates = search(tables)
    return Forecast(tables, candidates[0].layout), candidates


def _read(path: Path, model: Model, may_move: bool) -> tuple[SavedPlan | None, list[str]]:
    try:
        return read_saved_plan(path, model), []
    except PlanError as fault:
        if not may_move:
            return None, [f"{fault} It is ignored."]
        try:
            return None, [f"{fault} It is set aside as {path.replace(path.with_suffix('.damaged')).name}."]
        except OSError as error:
            return None, [f"{fault} It is ignored, and cannot be moved: {error.strerror}."]


def _explained(forecast: Forecast, candidates: Sequence[Candidate], rigs: Sequence[Rig]) -> Plan:
    plan, tables = _with_most_drafts(describe(forecast), forecast), forecast.stages.tables
    gpus = {(node, index): gpu for node, rig in enumerate(rigs) for index, gpu in enumerate(rig.gpus)}
    offered = {(card.node or 0, card.index) for card in tables.problem.cards}
    used = {(role.card.node or 0, role.card.index) for role in (*plan.stages, *plan.helpers)}
    left_out = [
        f"GPU {index}{f' of node {node}' * (len(rigs) > 1)} ({gpu.name}) is idle: --strata-gpus leaves it out."
        for (node, index), gpu in gpus.items()
        if (node, index) not in offered and not tables.problem.replica
    ]
    layers, has_draft, tiers = [stage.layers for stage in plan.stages], plan.draft_tokens > 0, forecast.tiers
    in_a_prompt = np.minimum(1, forecast.prefill.held + tiers.on_helpers) * forecast.stages.expert_bytes
    parked = ram_cache(tables.problem, len(layers), has_draft, on_cards=int(in_a_prompt.sum()))
    assert plan.predicted is not None
    plan = replace(
        plan,
        predicted=replace(plan.predicted, full_decode_tps=1 / forecast.full_token_seconds()),
        ram_budgets=share_ram(tables.problem, layers, has_draft, on_cards=tiers.on_cards[0], parked_bytes=parked),
        ram_cache_bytes=parked,
        idle=tuple(index for index, place in enumerate(gpus) if place not in used),
        runners_up=tuple(_runners_up(plan, tables, candidates)),
    )
    experts = forecast.stages.expert_bytes[0]
    by_tier = (experts * share[0] for share in (tiers.in_ram, tiers.on_disk, tiers.on_cards))
    plan = with_node_shares(plan, tables.problem, Holdings._make([experts, *by_tier, in_a_prompt[0]]))
    return replace(
        plan, reasons=(*explain(plan, forecast, candidates), *kv_choice.explain(plan, tables.problem), *left_out)
    )


def _with_most_drafts(plan: Plan, forecast: Forecast) -> Plan:
    """The server times each number up to the plan's. So a lone stage that drafts gets room for as many as it can have
    without a shorter chunk, and the prediction stays that of the best number."""
    tables, layout = forecast.stages.tables, forecast.stages.layouts
    if len(plan.stages) > 1 or not plan.draft_tokens:
        return plan
    for count in range(tables.problem.draft_counts[-1], plan.draft_tokens, -1):
        wider = Forecast(tables, layout._replace(drafts=np.array([[count]])))
        if not wider.shortfall[0] and wider.memory.chunk[0, 0] >= min(plan.prefill_chunk, WORTHWHILE_CHUNK):
            return replace(describe(wider), predicted=plan.predicted, prefill_chunk=plan.prefill_chunk)
    return plan


def _runners_up(plan: Plan, tables: Tables, candidates: Sequence[Candidate]) -> list[Plan]:
    """The next best choices of roles, and the best single card."""
    fitting = [candidate for candidate in candidates if candidate.score < UNFIT]
    # Equal cards that change places give the same time.
    distinct = (next(same) for _, same in itertools.groupby(fitting, lambda candidate: round(candidate.score, 3)))
    plans = (describe(Forecast(tables, each.layout)) for each in itertools.islice(distinct, _MOST_LOOKED_AT))
    useful = (other for other in plans if other.summary != plan.summary and all(each.slots for each in other.helpers))
    others = list(itertools.islice(useful, NUM_RUNNERS_UP))
    alone = next((candidate for candidate in fitting if candidate.num_cards == 1), None)
    if alone and all(len(each.stages) + len(each.helpers) > 1 for each in (plan, *others)):
        others.append(describe(Forecast(tables, alone.layout)))
    return others
