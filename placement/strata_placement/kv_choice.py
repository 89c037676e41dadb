"""Whether a plan pages KV to RAM, and how many tokens that RAM holds."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from strata_placement.cost.forecast import Forecast
from strata_placement.cost.tables import Tables
from strata_placement.errors import PlanError
from strata_placement.ledger import room_for
from strata_placement.paging import AUTO_RESIDENT_TOKENS, LONGEST_UNPAGED, KvPaging, KvSizes
from strata_placement.plan import Plan
from strata_placement.problem import Problem
from strata_placement.report.describe import tokens_held
from strata_placement.sizes import format_size

LEAST_SPEED_UP = 1.1  # of decode with the context full
LEAST_STRETCH = 1.25  # of a context that RAM too would cut
TOKEN_STEP = 1024


def propose(whole: Forecast, plan: Plan) -> Problem | None:
    """The problem with its KV paged, if that may be wanted. `whole` is the best layout without, and `plan` is of that.

    Paging sends experts to the disk only if it is asked for, or if --max-model-len does not fit otherwise.
    """
    problem = whole.stages.problem
    model, options = problem.model, problem.options
    asked, context = options.kv_resident, options.max_model_len or problem.model_context
    if asked == "all" or not model.attended_tokens or context <= (asked or LONGEST_UNPAGED):
        return None
    is_needed = bool(asked or (options.max_model_len and whole.shortfall[0]))
    if not (is_needed or options.max_model_len or plan.longest_context < context):
        return None

    sizes, num_stages = KvSizes(model, options.kv_value_bytes), len(plan.stages)
    beside_experts = model.embedding_bytes + (options.ram_cache or 0)
    for_experts = min(problem.ram_for_experts(num_stages), problem.spare_ram(num_stages) - beside_experts)
    spare = sizes.tokens_within(for_experts - int(whole.stages.expert_bytes.sum()))
    most = (
        sizes.tokens_within(for_experts - model.ring_bytes(num_stages, plan.draft_tokens > 0)) if is_needed else spare
    )
    if most < problem.context:
        if asked:
            raise PlanError(
                f"--strata-kv-resident needs {format_size(sizes.ram_bytes(problem.context))} of RAM for "
                f"{problem.context:,} tokens, and beside the least that the experts need there is room for {most:,}. "
                "Lower --max-model-len, raise --strata-ram, or set --kv-cache-dtype fp8."
            )
        return None

    def paged(num_tokens: int) -> Problem:
        return replace(problem, paging=KvPaging(asked or AUTO_RESIDENT_TOKENS, num_tokens))

    def is_tight(num_tokens: int) -> bool:
        """The card must still have room for a second request's state."""
        layout = whole.stages.layouts._replace(drafts=np.array([[plan.draft_tokens]]))
        memory = Forecast(Tables(paged(num_tokens)), layout).memory
        wanted = 2 * memory.most_state + memory.kv.on_card(num_tokens)
        return bool((room_for(wanted, memory.prompt_fixed, memory.prompt_per_token) > memory.room).any())

    # Requests keep the room that they shared in VRAM, as far as half of the RAM that is still spare reaches.
    shared = min(context * problem.max_num_seqs, tokens_held(whole), spare, (spare + context) // 2)
    wanted = max(shared, min(context, most))
    counts = [problem.context, *range(problem.context + TOKEN_STEP, wanted, TOKEN_STEP), wanted]
    num_tokens = counts[bisect_left(counts, True, lo=1, key=is_tight) - 1]
    if is_needed or num_tokens >= min(context, LEAST_STRETCH * plan.longest_context) or options.max_model_len:
        return paged(num_tokens)
    return None


def prefers(paged: Forecast, whole: Forecast) -> bool:
    """Each is the best layout for its problem."""
    options = whole.stages.problem.options
    if options.kv_resident:
        return True
    if paged.shortfall[0] or whole.shortfall[0]:
        return bool(paged.shortfall[0] < whole.shortfall[0])
    return not options.max_model_len or whole.full_token_seconds() >= LEAST_SPEED_UP * paged.full_token_seconds()


def explain(plan: Plan, problem: Problem) -> Iterator[str]:
    options = problem.options
    if plan.kv_paging and options.kv_resident:
        yield "KV is paged to RAM, as --strata-kv-resident asks."
    elif plan.kv_paging:
        cause = "would not fit, or would slow decode by a tenth or more" if options.max_model_len else "would be cut"
        yield f"KV is paged to RAM: with all of it in VRAM, the context {cause}. `--strata-kv-resident all` does that."
    elif problem.model.attended_tokens and not options.kv_resident and plan.longest_context < problem.model_context:
        yield (
            f"KV is not paged to RAM. A --max-model-len past {max(plan.longest_context, LONGEST_UNPAGED):,} would "
            "turn that on, with RAM that the experts might lack."
        )
