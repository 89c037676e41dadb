"""Why a plan is as it is."""

from collections.abc import Iterator, Sequence

from strata_placement.cost.forecast import UNFIT, Forecast
from strata_placement.ledger import LARGEST_CHUNK, WORTHWHILE_CHUNK
from strata_placement.plan import Plan
from strata_placement.problem import Problem
from strata_placement.search.roles import Candidate
from strata_placement.sizes import format_size


def explain(plan: Plan, forecast: Forecast, candidates: Sequence[Candidate]) -> Iterator[str]:
    problem = forecast.stages.problem
    yield from _roles(plan, problem, candidates)
    yield _last_stage(plan)
    yield from _chunk(plan, forecast)
    if problem.model.draft and not plan.draft_tokens and len(problem.draft_counts) > 1:
        yield "Drafting is off: with these cards it would not fit, or would cost more than it saves."
    if plan.overlaps:
        yield (
            f"Windows of {plan.draft_tokens // 2} drafts overlap: the first stage runs the next while the last is "
            "checked. The server does so only where it measures a gain."
        )
    lendable = max(0, int(forecast.memory.room[0, 0] - forecast.memory.conversations[0, 0]))
    if plan.picture_bytes > lendable:
        yield (
            f"With the context full, {plan.stages[0].card} can lend {format_size(lendable)}, so the largest pictures "
            "may fail. Lower --strata-picture-tokens."
        )
    if plan.disk_bytes:
        fix = "More RAM" if problem.options.ram is None else "A larger --strata-ram"
        size = format_size(plan.disk_bytes)
        yield f"RAM and the cards together cannot hold {size} of the experts, so they stay on disk. {fix} would help."
    if forecast.stages.tables.corrections.apply:
        decode, prefill = forecast.corrections[0]
        yield f"As `strata bench` found, decode takes {decode:.2f} times the usual time, and prefill {prefill:.2f}."
    if any(role.card.is_shared for role in (*plan.stages, *plan.helpers)):
        yield "Entries that share a GPU are priced as separate cards. They take turns, so the run will be slower."


def _roles(plan: Plan, problem: Problem, candidates: Sequence[Candidate]) -> Iterator[str]:
    for index, card in enumerate(problem.cards):
        if any(stage.card == card for stage in plan.stages):
            continue
        is_helper = any(helper.card == card for helper in plan.helpers)
        no_stage, no_helper = problem.stage_obstacle(card), problem.helper_obstacle(card)
        if card.must_help:
            yield f"{card} is a helper, as --strata-helpers asks."
        elif is_helper and no_stage:
            yield f"{card} is a helper, and cannot be a stage: {no_stage}."
        elif is_helper:
            yield f"{card} is a helper. {_best_with(index, 'a stage', candidates)}"
        else:
            causes = [f"It cannot be a stage: {no_stage}." if no_stage else _best_with(index, "a stage", candidates)]
            if no_helper and no_helper == no_stage:
                causes = [f"It cannot be used: {no_helper}."]
            elif problem.options_of(card).helpers is not None:
                causes.append("--strata-helpers does not name it.")
            else:
                causes.append(
                    f"It cannot help: {no_helper}." if no_helper else _best_with(index, "a helper", candidates)
                )
            yield f"{card} is idle. {' '.join(causes)}"


def _best_with(card: int, role: str, candidates: Sequence[Candidate]) -> str:
    for candidate in candidates:
        if candidate.score >= UNFIT:
            break
        layouts, row = candidate.layouts, candidate.row
        if card in layouts.cards[row] if role == "a stage" else layouts.helpers[row].sum() >> card & 1:
            return f"As {role}, a request would take {candidate.score:.2f} s at best."
    return f"No plan fits with it as {role}."


def _last_stage(plan: Plan) -> str:
    last = plan.stages[-1]
    draft = f", the draft ({format_size(last.draft_bytes)})" if last.draft_bytes else ""
    return (
        f"{last.card} has the last layer, so it pays for the output head ({format_size(last.head_bytes)}){draft} "
        f"and graphs with the sampler ({format_size(last.graph_bytes)})."
    )


def _chunk(plan: Plan, forecast: Forecast) -> Iterator[str]:
    memory, chunk = forecast.memory, plan.prefill_chunk
    tightest = int(memory.longest_chunk[0].argmin())
    if memory.longest_chunk[0, tightest] == chunk < LARGEST_CHUNK:
        wanted = WORTHWHILE_CHUNK if chunk < WORTHWHILE_CHUNK else LARGEST_CHUNK
        yield (
            f"{plan.stages[tightest].card} cuts the prompt chunk to {chunk:,} tokens: it can lend "
            f"{format_size(memory.lendable[0, tightest])}, and {wanted:,} tokens would borrow "
            f"{format_size(memory.loan(wanted)[0, tightest])}."
        )
    elif len(plan.stages) > 1 and chunk < forecast.prefill.num_tokens:
        yield f"Prompts go in chunks of {chunk:,} tokens, so that the stages work on several at once."
