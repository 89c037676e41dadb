"""Full-size models for the planner's tests, and what every plan must satisfy."""

import functools
import tempfile
from pathlib import Path
from types import SimpleNamespace

from benchmarks.planning.sample_rigs import read_model, write_headers
from strata_placement.errors import PlanError
from strata_placement.planner import make_plan
from strata_placement.rig import Rig
from strata_vllm.device import cards, machine
from strata_vllm.launch import planning
from strata_vllm.launch.settings import Limits, Settings


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="strata-headers-")  # removed when the process ends


@functools.cache
def pack_path(pack):
    return write_headers(Path(_folder().name), pack)


@functools.cache
def flash_next(pack):
    return read_model(pack_path(pack))


def parse_options(flags):
    limits = {name: value for name, value in flags.items() if name in Limits.model_fields}
    settings = Settings.parse({name: value for name, value in flags.items() if name not in limits})
    return settings.for_planner(**dict(Limits.parse(limits)))


def pretend_rig(monkeypatch, rig):
    """NVML and the probe both find it. Returns the probes that are started."""
    found = [cards.Card(i, gpu.uuid, gpu.name, gpu.capability, gpu.vram_mib << 20) for i, gpu in enumerate(rig.gpus)]
    probes = []

    def probe(measured, folder):
        probes.append([card.index for card in measured])
        return SimpleNamespace(result=lambda: rig, close=lambda: None)

    monkeypatch.setattr(cards, "list_cards", lambda: found)
    monkeypatch.setattr(cards.Card, "free_bytes", lambda card: card.total_bytes - (rig.gpus[card.index].used_mib << 20))
    monkeypatch.setattr(machine, "available_ram", lambda: int(rig.host.ram_gib * 2**30))
    monkeypatch.setattr(planning, "RigProbe", probe)
    return probes


def plan_for(model, rig, state_dir=None, **flags):
    """`model` may be a pack's name. Unless the flags say otherwise, for one request and 32,768 tokens."""
    options = parse_options({"max_model_len": 32768, "max_num_seqs": 1} | flags)
    return make_plan(flash_next(model) if isinstance(model, str) else model, rig, options, state_dir)


def request_seconds(model, rig, **flags):
    """Infinite where nothing fits."""
    try:
        return plan_for(model, rig, **flags).predicted.weighed_s
    except PlanError:
        return float("inf")


def alone(rig, index):
    return Rig(rig.host, (rig.gpus[index],))


def choices(plan):
    """What was chosen, whatever the cards' places in the rig."""
    stages = [(stage.card.gpu, stage.layers, stage.slots) for stage in plan.stages]
    helpers = [(helper.card.gpu, helper.stage, helper.slots) for helper in plan.helpers]
    return stages, helpers, plan.prefill_chunk, plan.draft_tokens, plan.predicted.request_s


def check_sound(plan, model, rig, kv_value_bytes=2):
    """Each card's needs are added up again, from the tensors' sizes and Flash-Next's published KV and state."""
    assert [layer for stage in plan.stages for layer in stage.layers] == list(range(len(model.layers)))
    roles = (*plan.stages, *plan.helpers)
    assert sorted([*(role.card.index for role in roles), *plan.idle]) == list(range(len(rig.gpus)))
    for role in roles:
        assert role.ledger.total <= role.card.budget <= role.card.gpu.vram_mib << 20
        assert role.free_bytes >= role.card.reserve
    for stage in plan.stages:
        is_last = stage is plan.stages[-1]
        layers = [model.layers[index] for index in stage.layers] + [model.draft] * (is_last and plan.draft_tokens > 0)
        assert stage.card.gpu.capability >= (8, 0)
        assert stage.ledger.dense == sum(layer.dense.num_bytes for layer in layers) + is_last * model.head.num_bytes
        num_linear = sum(index % 4 != 3 for index in stage.layers)
        num_sparse, cell_bytes = len(layers) - num_linear, 1024 * kv_value_bytes
        least = num_linear * (3 << 20) + num_sparse * cell_bytes * plan.context
        if plan.kv_paging and num_sparse:
            cells = max(num_sparse * plan.kv_paging.resident_tokens, plan.context)
            least = num_linear * (3 << 20) + cells * cell_bytes + num_sparse * 64 * plan.context
        most_states = num_linear * (50 if plan.overlaps else 30) << 20
        assert least <= stage.ledger.conversations <= 1.1 * least + most_states
        assert stage.slots <= stage.num_experts == 512 * len(layers)
        assert stage.slots * sum(layer.experts.num_bytes for layer in layers) <= stage.ledger.slots * stage.num_experts
    assert all(helper.card.gpu.capability >= (7, 5) for helper in plan.helpers)
