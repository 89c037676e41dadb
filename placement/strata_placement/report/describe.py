"""The plan that one layout makes. A forecast here has a single row."""

from collections.abc import Iterator

from strata_placement.cost import calibration
from strata_placement.cost.forecast import Forecast
from strata_placement.layouts import members
from strata_placement.ledger import Ledger, PromptCost, conversation_limit
from strata_placement.plan import Helper, Plan, Prediction, Stage
from strata_placement.report.limits import decode_limit, prefill_limit


def describe(forecast: Forecast) -> Plan:
    problem, layout = forecast.stages.problem, forecast.stages.layouts
    stages = tuple(describe_stage(forecast, index) for index in range(layout.num_stages))
    experts, tiers = forecast.stages.expert_bytes, forecast.tiers
    ram_bytes, disk_bytes = (round((experts * share).sum()) for share in (tiers.in_ram, tiers.on_disk))
    predicted = Prediction(
        decode_tps=float(problem.workload.num_requests / forecast.token_seconds[0]),
        prefill_tps=float(forecast.prefill.num_tokens / forecast.prompt_seconds[0]),
        request_s=float(forecast.request_seconds[0]),
        weighed_s=float(forecast.weighed_seconds[0]),
        decode_limit=decode_limit(forecast),
        prefill_limit=prefill_limit(forecast),
        decode_correction=float(forecast.corrections[0, 0]),
        prefill_correction=float(forecast.corrections[0, 1]),
    )
    return Plan(
        model_name=problem.model.name,
        workload=problem.workload,
        context=problem.context,
        longest_context=min(problem.model_context, max(problem.context, tokens_held(forecast))),
        stages=stages,
        helpers=tuple(helper for index, stage in enumerate(stages) for helper in _helpers(forecast, index, stage)),
        prefill_chunk=int(forecast.memory.chunk[0, 0]),
        draft_tokens=int(layout.drafts[0, 0]),
        overlaps=bool(forecast.stages.overlaps[0, 0]),
        ram_bytes=ram_bytes,
        disk_bytes=disk_bytes,
        vram_only_bytes=max(0, int(experts.sum()) - ram_bytes - disk_bytes),
        cpu_threads=0 if problem.options.cpu_share == 0 else problem.cpu_threads(layout.num_stages),
        max_num_seqs=problem.max_num_seqs,
        predicted=predicted,
        kv_paging=problem.paging,
        kv_ram_bytes=problem.kv_ram_bytes,
        picture_tokens=problem.model.picture_tokens,
        picture_bytes=problem.model.picture_bytes,
    )


def describe_stage(forecast: Forecast, index: int) -> Stage:
    stages, memory, at = forecast.stages, forecast.memory, (0, index)
    card, draft = stages.problem.cards[stages.layouts.cards[at]], stages.problem.model.draft
    num_experts, expert_bytes = int(stages.num_experts[at]), int(stages.expert_bytes[at])
    slot_bytes = min(expert_bytes, max(0, int(memory.room[at] - memory.conversations[at])))
    dense, runtime, conversations = (int(item[at]) for item in (memory.dense, memory.runtime, memory.conversations))
    return Stage(
        card=card,
        ledger=Ledger(dense, runtime, conversations, prompt=0, slots=slot_bytes, reserve=card.reserve),
        slots=num_experts * slot_bytes // max(expert_bytes, 1),
        layers=range(*stages.layouts.bounds[0, index : index + 2]),
        num_experts=num_experts,
        working_slots=int(num_experts * memory.held[at]),
        head_bytes=int(memory.head[index]),
        draft_bytes=draft.dense.num_bytes if draft and stages.has_draft[at] else 0,
        graph_bytes=int(memory.graphs[at]),
        disk_share=float(forecast.tiers.on_disk[at]),
        standing_tokens=int(memory.standing_tokens[at]),
    )


def _helpers(forecast: Forecast, index: int, stage: Stage) -> Iterator[Helper]:
    stages, pools = forecast.stages, forecast.stages.tables.helpers
    pool, expert_bytes = stages.layouts.helpers[0, index], int(stages.expert_bytes[0, index])
    pooled = min(pools.room[pool], expert_bytes - stage.ledger.slots)
    for member in members(pool):
        card, slot_bytes = stages.problem.cards[member], int(pooled * pools.parts[pool, member])
        ledger = Ledger(0, calibration.HELPER_BYTES, conversations=0, prompt=0, slots=slot_bytes, reserve=card.reserve)
        yield Helper(card, ledger, stage.num_experts * slot_bytes // max(expert_bytes, 1), index)


def tokens_held(forecast: Forecast) -> int:
    """The most that requests can share, beside one's recurrent state."""
    if paging := forecast.stages.problem.paging:
        return paging.ram_tokens
    return min(_tokens_on_card(forecast, index) for index in range(forecast.stages.layouts.num_stages))


def _tokens_on_card(forecast: Forecast, index: int) -> int:
    memory, at = forecast.memory, (0, index)
    cost = PromptCost(int(memory.prompt_fixed[at]), int(memory.prompt_per_token[at]))
    for_tokens = conversation_limit(int(memory.room[at]), cost) - memory.most_state[at]
    token_bytes, window_bytes = max(memory.kv.token_bytes[at], 1), memory.window_bytes[at]
    if_long = (for_tokens - window_bytes * memory.tokens_in_flight) // token_bytes
    return int(max(if_long, for_tokens // (token_bytes + window_bytes)))
