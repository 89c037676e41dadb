"""A plan as plain text, for a terminal or a log."""

import itertools
import textwrap

from strata_placement.plan import Plan, Role, Stage
from strata_placement.sizes import MIB, format_size

BAR_WIDTH, TEXT_WIDTH = 72, 110


def format_plan(plan: Plan) -> str:
    workload, memory = plan.workload, "VRAM" if plan.has_cards else "RAM"
    requests = "one request" if workload.num_requests == 1 else f"{workload.num_requests} requests at once"
    drafts = f"drafts up to {plan.draft_tokens} a step" if plan.draft_tokens else "no drafting"
    lines = [
        f"Plan for {plan.model_name}: {plan.summary}.",
        f"{memory} is shown with {plan.context:,} tokens of context in use. At most {plan.longest_context:,} fit.",
    ]
    for role in (*plan.stages, *plan.helpers):
        lines += ["", _heading(plan, role), *_bar(role)]
    in_vram = f"{format_size(plan.vram_only_bytes)} only in VRAM, " if plan.vram_only_bytes else ""
    on_disk = format_size(plan.disk_bytes) if plan.disk_bytes else "none"
    lines += [
        "",
        f"Experts: {format_size(plan.ram_bytes)} in RAM, {in_vram}{on_disk} on disk. "
        f"Prompt chunk {plan.prefill_chunk:,}; {drafts}; {plan.cpu_threads} CPU threads.",
        f"Idle conversations: {format_size(plan.ram_cache_bytes)} of RAM."
        if plan.ram_cache_bytes
        else "Idle conversations get no RAM. To keep more than VRAM does, give --strata-ram-cache a size.",
    ]
    if paging := plan.kv_paging:
        lines.append(
            f"KV: {format_size(plan.kv_ram_bytes)} of RAM for {paging.ram_tokens:,} tokens, with "
            f"{paging.resident_tokens:,} of each layer's in VRAM."
        )
    if plan.picture_tokens:
        lines.append(
            f"Pictures: up to {plan.picture_tokens:,} tokens each. While it reads one, the tower borrows up to "
            f"{format_size(plan.picture_bytes)} on {plan.stages[0].card.short_name}."
        )
    lines += [
        f"  Node {node}: {format_size(share.ram_bytes)} of experts in RAM and {format_size(share.disk_bytes)} on disk; "
        f"{format_size(share.ram_cache_bytes)} for idle conversations; {share.cpu_threads} CPU threads."
        for node, share in enumerate(plan.nodes)
    ]
    if predicted := plan.predicted:
        lines += [
            "",
            f"Predicted, for {requests} of {workload.prompt_tokens:,} + {workload.reply_tokens:,} tokens:",
            f"  Decode  {predicted.decode_tps:9,.1f} tok/s  limited by {predicted.decode_limit}",
            f"  Prefill {predicted.prefill_tps:9,.0f} tok/s  limited by {predicted.prefill_limit}",
            f"  Request {predicted.request_s:9,.2f} s",
        ]
    if plan.runners_up:
        lines += ["", "Runners-up:", f"  {'Request':>9} {'Decode':>8} {'Prefill':>8}", *map(_row, plan.runners_up)]
    lines += ["", "Why:"]
    for reason in plan.reasons:
        lines += textwrap.wrap(
            reason, TEXT_WIDTH, initial_indent="  - ", subsequent_indent="    ", break_on_hyphens=False
        )
    return "\n".join(lines)


def _heading(plan: Plan, role: Role) -> str:
    start = f"{role.card}, {role.card.budget // MIB:,} MiB:"
    if not isinstance(role, Stage):
        return f"{start} helper, {role.slots:,} slots"
    working = f" ({role.working_slots:,} under this workload)" if role.working_slots > role.slots * 1.01 else ""
    return (
        f"{start} stage {plan.stages.index(role)}, layers {role.layers[0]}-{role.layers[-1]}, "
        f"{role.slots:,} slots{working} for {role.num_experts:,} experts"
    )


def _bar(role: Role) -> list[str]:
    ledger = role.ledger
    head, draft = (role.head_bytes, role.draft_bytes) if isinstance(role, Stage) else (0, 0)
    items = [
        ("D", "dense", ledger.dense - head - draft),
        ("H", "head", head),
        ("M", "MTP draft", draft),
        ("R", "runtime and graphs", ledger.runtime),
        ("K", "KV and state", ledger.conversations),
        ("E", "experts", ledger.slots),
        (".", "unused", role.free_bytes - ledger.reserve),
        ("_", "reserve", ledger.reserve),
    ]
    items = [item for item in items if item[2] >= MIB]
    # Each item gets one cell, so that every label is in the bar.
    cells = (BAR_WIDTH - len(items)) / sum(size for _, _, size in items)
    edges = [round(total * cells) for total in itertools.accumulate((size for _, _, size in items), initial=0)]
    bar = "".join(
        item[0] * (1 + end - start) for item, (start, end) in zip(items, itertools.pairwise(edges), strict=True)
    )
    labels = "  ".join(f"{letter} {label} {size // MIB:,}" for letter, label, size in items)
    return [f"  [{bar}]", f"  {labels}"]


def _row(plan: Plan) -> str:
    predicted = plan.predicted
    assert predicted is not None
    return f"  {predicted.request_s:7,.2f} s {predicted.decode_tps:8,.1f} {predicted.prefill_tps:8,.0f}  {plan.summary}"
