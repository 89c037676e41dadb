"""A plan for other programs to read."""

from dataclasses import asdict
from typing import Any

from strata_placement.plan import NodeShare, Plan, Role
from strata_placement.sizes import GIB, MIB
from strata_placement.without_cards import Cpu

VERSION = 1


def plan_as_json(plan: Plan) -> dict[str, Any]:
    return {
        "version": VERSION,
        "model": plan.model_name,
        "workload": asdict(plan.workload),
        "context": plan.context,
        **_layout(plan),
        "ram_cache_gib": round(plan.ram_cache_bytes / GIB, 3),
        "kv_paging": plan.kv_paging and asdict(plan.kv_paging) | {"ram_gib": round(plan.kv_ram_bytes / GIB, 3)},
        "pictures": _pictures(plan) if plan.picture_tokens else None,
        **({"nodes": list(map(_node, plan.nodes))} if plan.nodes else {}),
        "idle": list(plan.idle),
        "runners_up": [_layout(other) for other in plan.runners_up],
        "reasons": list(plan.reasons),
        "change": plan.change,
        "warnings": list(plan.warnings),
    }


def _layout(plan: Plan) -> dict[str, Any]:
    stages = [
        _role(stage)
        | {
            "layers": [stage.layers[0], stage.layers[-1]],
            "experts": stage.num_experts,
            "working_slots": stage.working_slots,
            "head_mib": stage.head_bytes // MIB,
            "draft_mib": stage.draft_bytes // MIB,
            "graphs_mib": stage.graph_bytes // MIB,
        }
        for stage in plan.stages
    ]
    return {
        "stages": stages,
        "helpers": [_role(helper) | {"stage": helper.stage} for helper in plan.helpers],
        "prefill_chunk": plan.prefill_chunk,
        "largest_chunk": plan.largest_chunk,
        "draft_tokens": plan.draft_tokens,
        "overlaps": plan.overlaps,
        "cpu_threads": plan.cpu_threads,
        "longest_context": plan.longest_context,
        "experts": {
            "ram_gib": round(plan.ram_bytes / GIB, 3),
            "vram_only_gib": round(plan.vram_only_bytes / GIB, 3),
            "disk_gib": round(plan.disk_bytes / GIB, 3),
        },
        "predicted": _rounded(asdict(plan.predicted)) if plan.predicted else None,
    }


def _pictures(plan: Plan) -> dict[str, int]:
    return {"most_tokens": plan.picture_tokens, "loan_mib": plan.picture_bytes // MIB}


def _node(share: NodeShare) -> dict[str, Any]:
    sizes = {"ram_gib": share.ram_bytes, "disk_gib": share.disk_bytes, "ram_cache_gib": share.ram_cache_bytes}
    return {name: round(size / GIB, 3) for name, size in sizes.items()} | {"cpu_threads": share.cpu_threads}


def _rounded(values: dict[str, Any]) -> dict[str, Any]:
    return {key: round(value, 3) if isinstance(value, float) else value for key, value in values.items()}


def _role(role: Role) -> dict[str, Any]:
    return {
        "gpu": None if isinstance(role.card, Cpu) else role.card.index,
        **({} if role.card.node is None else {"node": role.card.node}),
        "name": role.card.gpu.name,
        "slots": role.slots,
        "free_mib": role.free_bytes // MIB,
        "budget_mib": role.card.budget // MIB,
        "ledger_mib": {item: size // MIB for item, size in asdict(role.ledger).items()},
    }
