"""The plan for a machine with no GPU. Each stage's ledger is then of RAM, and no speed is predicted."""

from itertools import pairwise

from strata_placement import estimates
from strata_placement.cards import Card
from strata_placement.cost import calibration
from strata_placement.host_shares import ram_cache, share_ram
from strata_placement.ledger import Ledger
from strata_placement.nodes import split_by_ram
from strata_placement.plan import Plan, Stage
from strata_placement.problem import Problem
from strata_placement.rig import Gpu

LONGEST_CONTEXT, CHUNK = 32768, 512
_REASON = "No GPU is visible, so the CPU serves, slowly. To plan for other cards, give `strata plan` a --rig file."


class Cpu(Card):
    @property
    def short_name(self) -> str:
        return f"the CPU{self.of_node}"

    def __str__(self) -> str:
        return f"The CPU{self.of_node}"


def plan_without_cards(problem: Problem) -> Plan:
    model, options, drafts = problem.model, problem.options, problem.draft_counts[-1]
    context = options.max_model_len or min(LONGEST_CONTEXT, problem.model_context)
    ranges = [range(*bounds) for bounds in pairwise((0, *(options.split or split_by_ram(problem)), len(model.layers)))]
    kv_bytes = estimates.kv_capacity(model, context, problem.max_num_seqs, drafts, options.kv_value_bytes)
    budgets = share_ram(problem, ranges, drafts > 0, model.dense_bytes + kv_bytes)
    stages, expert_bytes = [], 0
    for index, (layers, budget) in enumerate(zip(ranges, budgets, strict=True)):
        is_last = layers is ranges[-1]
        draft = [model.draft] if model.draft and drafts and is_last else []
        own, head = [*model.layers[layers.start : layers.stop], *draft], is_last * model.head.num_bytes
        own_bytes = sum(layer.experts.num_bytes for layer in own)
        num_experts = model.num_experts * sum(layer.experts.count > 0 for layer in own)
        ledger = Ledger(
            dense=head + sum(layer.dense.num_bytes for layer in own),
            runtime=calibration.STAGE_RAM if layers.start else calibration.ENGINE_RAM,
            conversations=kv_bytes * len(layers) // len(model.layers),
            prompt=0,
            slots=own_bytes if budget is None else min(own_bytes, budget),
            reserve=0,
        )
        node = index * len(problem.nodes) // len(ranges) if problem.nodes else None
        cpu = Cpu(Gpu("CPU", 0, (0, 0), 0, 0, 0, 0), index=-1, position=0, budget=ledger.total, reserve=0, node=node)
        slots, draft_bytes = num_experts * ledger.slots // own_bytes, sum(each.dense.num_bytes for each in draft)
        stages.append(Stage(cpu, ledger, slots, layers, num_experts, slots, head, draft_bytes, graph_bytes=0))
        expert_bytes += own_bytes
    ram_bytes = sum(stage.ledger.slots for stage in stages)
    return Plan(
        model.name, problem.workload, context, context, tuple(stages), (), CHUNK, drafts, ram_bytes,
        expert_bytes - ram_bytes, problem.cpu_threads(len(stages)), problem.max_num_seqs, predicted=None,
        ram_budgets=budgets, reasons=(_REASON,), picture_tokens=model.picture_tokens, picture_bytes=model.picture_bytes,
        ram_cache_bytes=ram_cache(problem, len(stages), drafts > 0, model.dense_bytes + kv_bytes),
    )  # fmt: skip
