"""Machines on which another engine's placement went wrong, and others of their kinds."""

import re
from dataclasses import replace

import pytest

from benchmarks.planning.sample_rigs import GPUS, PACK_OF, named_rig
from strata_placement.errors import PlanError
from strata_placement.rig import Host, Rig
from strata_placement.sizes import GIB, MIB
from tests.support.planning import alone, check_sound, choices, flash_next, plan_for, request_seconds

pytestmark = pytest.mark.xdist_group("planner")

FITTING = [name for name in PACK_OF if name != "too-small"]
HOST = Host(ram_gib=128, cores=12, ram_gbps=70, disk_gbps=3)


def plan_of(name, **flags):
    return plan_for(PACK_OF[name], named_rig(name), **flags)


def gpus_of(roles):
    return [role.card.index for role in roles]


def with_gpu(rig, index, **changes):
    return replace(rig, gpus=tuple(replace(gpu, **changes) if i == index else gpu for i, gpu in enumerate(rig.gpus)))


@pytest.mark.parametrize("max_num_seqs", [1, 16])
@pytest.mark.parametrize("name", FITTING)
def test_every_plan_is_sound_and_no_slower_than_one_card(name, max_num_seqs):
    pack, rig = PACK_OF[name], named_rig(name)
    plan = plan_for(pack, rig, max_num_seqs=max_num_seqs)
    check_sound(plan, flash_next(pack), rig)
    assert plan.draft_tokens > 0
    assert choices(plan_for(pack, replace(rig, gpus=rig.gpus[::-1]), max_num_seqs=max_num_seqs)) == choices(plan)
    for index in range(len(rig.gpus)):
        assert plan.predicted.weighed_s <= request_seconds(pack, alone(rig, index), max_num_seqs=max_num_seqs)


@pytest.mark.parametrize("name", FITTING[:6])
def test_reserves_are_kept_with_the_longest_context_full(name):
    plan = plan_of(name, max_model_len=262144, kv_cache_dtype="fp8")
    check_sound(plan, flash_next(PACK_OF[name]), named_rig(name), kv_value_bytes=1)
    assert plan.context == 262144
    assert sum(stage.ledger.conversations for stage in plan.stages) + plan.kv_ram_bytes > 3 * GIB


@pytest.mark.parametrize("max_num_seqs", [1, 16])
def test_fast_small_and_slow_big_both_work(max_num_seqs):
    plan = plan_of("fast-small-slow-big", max_num_seqs=max_num_seqs)
    reported = plan_of("fast-small-slow-big", max_num_seqs=max_num_seqs, gpus="1,0", gpu_order="as-given", split="17")
    assert (gpus_of(reported.stages), reported.split) == ([1, 0], (17,))
    assert not plan.idle and plan.prefill_chunk >= 8192
    assert plan.predicted.request_s < reported.predicted.request_s


def test_a_turing_card_helps_and_the_plan_says_why():
    plan = plan_of("fast-small-turing-big")
    assert (gpus_of(plan.stages), gpus_of(plan.helpers)) == ([0], [1])
    assert any("RTX 2080 Ti 22GB" in reason and "bfloat16" in reason for reason in plan.reasons)


def test_a_turing_card_is_a_stage_for_a_model_that_runs_in_float16():
    model = flash_next("iq3_s")
    model = replace(model, needs_bfloat16=False)
    assert gpus_of(plan_for(model, alone(named_rig("fast-small-turing-big"), 1)).stages) == [0]


def test_a_card_too_old_for_the_kernels_is_idle():
    plan = plan_for("iq3_s", Rig(HOST, (GPUS["GTX 1080 Ti"], GPUS["RTX 4070"])))
    assert plan.idle == (0,)
    assert any("GTX 1080 Ti) is idle" in reason and "kernels need 7.5" in reason for reason in plan.reasons)


@pytest.mark.parametrize(
    "rig",
    [
        named_rig("big-and-small"),
        Rig(HOST, (GPUS["RTX 4090"], GPUS["RTX 3080"])),
        Rig(HOST, (GPUS["RTX 5090"], GPUS["RTX 4070"])),
    ],
)
def test_a_small_card_beside_a_big_one_costs_no_prefill(rig):
    plan, big = plan_for("q4_k_xl", rig), plan_for("q4_k_xl", alone(rig, 0))
    assert plan.prefill_chunk >= 8192
    assert plan.predicted.prefill_tps >= big.predicted.prefill_tps
    assert plan.predicted.decode_tps > big.predicted.decode_tps


def test_a_forced_split_that_cuts_the_chunk_names_the_card():
    plan = plan_of("big-and-small", gpu_order="as-given", split="8")
    assert plan.prefill_chunk < 8192
    assert any(f"(RTX 3080) cuts the prompt chunk to {plan.prefill_chunk:,}" in reason for reason in plan.reasons)


def test_the_last_stage_pays_for_head_draft_and_graphs():
    model, plan = flash_next("q4_k_xl"), plan_of("tight-pair", split="24")
    first, last = plan.stages
    assert (first.head_bytes, first.draft_bytes) == (0, 0)
    assert (last.head_bytes, last.draft_bytes) == (model.head.num_bytes, model.draft.dense.num_bytes)
    assert last.graph_bytes > first.graph_bytes + 100 * MIB
    assert last.ledger.runtime - first.ledger.runtime == pytest.approx(last.graph_bytes - first.graph_bytes, abs=2)


@pytest.mark.parametrize(("ram", "reads_disk"), [("30GiB", True), ("44GiB", False)])
def test_ram_and_the_cards_add_up_and_only_the_rest_goes_to_disk(ram, reads_disk):
    model, plan = (
        flash_next("q4_k_xl"),
        plan_for("q4_k_xl", named_rig("equal-pair"), ram=ram, split="24", draft_tokens=1),
    )
    on_cards = sum(stage.ledger.slots for stage in plan.stages)
    total = sum(layer.experts.num_bytes for layer in (*model.layers, model.draft))

    assert plan.ram_bytes + plan.vram_only_bytes + plan.disk_bytes == pytest.approx(total, abs=2)
    assert bool(plan.disk_bytes) == reads_disk == any(stage.disk_share for stage in plan.stages)
    assert (plan.vram_only_bytes >= on_cards) == reads_disk and plan.vram_only_bytes > on_cards / 2
    assert sum(plan.ram_budgets) + plan.ram_cache_bytes <= int(ram[:2]) * GIB


def test_where_ram_holds_every_expert_none_is_only_in_vram():
    assert (plan_of("equal-pair").vram_only_bytes, plan_of("equal-pair").disk_bytes) == (0, 0)


@pytest.mark.parametrize("first_link", [1.0, 1.4, 1.7])
def test_a_noisy_link_and_less_vram_give_one_plan(tmp_path, first_link):
    def chosen(link, lost_mib):
        rig = with_gpu(named_rig("noisy-link"), 1, link_gbps=link)
        rig = replace(rig, gpus=tuple(replace(gpu, vram_mib=gpu.vram_mib - lost_mib) for gpu in rig.gpus))
        plan = plan_for("q4_k_xl", rig, tmp_path)
        return plan.summary, plan.prefill_chunk, plan.draft_tokens, plan.change

    first = chosen(first_link, 0)
    assert {chosen(link, lost) for link in (1.0, 1.2, 1.5, 1.7) for lost in (0, 300)} == {first}


def test_a_card_swapped_or_removed_gives_a_new_plan(tmp_path):
    rig = named_rig("noisy-link")
    plan_for("q4_k_xl", rig, tmp_path)
    swapped = plan_for("q4_k_xl", replace(rig, gpus=(rig.gpus[0], GPUS["RTX 4090"])), tmp_path)
    assert "RTX 3090" in swapped.change and not swapped.idle
    removed = plan_for("q4_k_xl", alone(rig, 0), tmp_path)
    assert "RTX 4090" in removed.change and removed.summary == "layers 0-47 on GPU 0"


@pytest.mark.parametrize("pack", ["iq3_s", "q4_k_xl"])
@pytest.mark.parametrize(
    "rig", [named_rig("equal-pair"), *(Rig(HOST, (GPUS[name],) * 2) for name in ("RTX 3090", "RTX 5090"))]
)
def test_an_equal_pair_is_two_stages_and_the_last_is_no_longer(pack, rig):
    """Or as good as: where many experts miss, a helper can tie with a stage."""
    plan = plan_for(pack, rig, helpers="none")
    first, last = plan.stages
    assert len(last.layers) <= len(first.layers)
    assert plan.predicted.weighed_s < 1.01 * request_seconds(pack, rig)


@pytest.mark.parametrize(
    "rig", [named_rig("strong-and-weak"), Rig(HOST, (GPUS["RTX 5090"], replace(GPUS["RTX 3050"], link_gbps=6.0)))]
)
def test_a_weak_card_is_no_stage(rig):
    assert gpus_of(plan_for("iq3_s", rig).stages) == [0]


@pytest.mark.parametrize("pack", ["iq3_s", "q4_k_xl"])
@pytest.mark.parametrize("link", [0.8, 1.6, 3.0])
def test_a_card_behind_a_riser_is_nearly_resident_or_a_helper(pack, link):
    plan = plan_for(pack, with_gpu(named_rig("one-slow-link"), 1, link_gbps=link))
    shares = [stage.slots / stage.num_experts for stage in plan.stages if stage.card.index == 1]
    assert shares[0] >= 0.9 if shares else gpus_of(plan.helpers) == [1]


@pytest.mark.parametrize(
    ("pack", "rig"),
    [
        ("iq3_s", named_rig("four-equal")),
        ("iq3_s", Rig(HOST, (GPUS["RTX 3090"],) * 3)),
        ("q4_k_xl", Rig(HOST, (GPUS["RTX 5090"],) * 4)),
    ],
)
def test_equal_cards_that_hold_every_expert_are_cut_evenly(pack, rig):
    stages = plan_for(pack, rig).stages
    counts = [len(stage.layers) for stage in stages]
    assert len(stages) >= 2 and max(counts) - min(counts) <= 3
    assert all(stage.slots == stage.num_experts for stage in stages)


def test_too_small_is_refused_with_the_exact_shortfall():
    rig = named_rig("too-small")
    with pytest.raises(PlanError, match=r"RTX 3050.*lower --max-model-len.*smaller quant") as caught:
        plan_for("q4_k_xl", rig)
    needed = rig.gpus[0].vram_mib + int(re.search(r"([\d,]+) MiB too little", str(caught.value))[1].replace(",", ""))
    assert plan_for("q4_k_xl", with_gpu(rig, 0, vram_mib=needed)).summary == "layers 0-47 on GPU 0"
    with pytest.raises(PlanError, match="is 1 MiB too little"):
        plan_for("q4_k_xl", with_gpu(rig, 0, vram_mib=needed - 1))


def test_cards_too_small_alone_hold_the_model_together():
    rig = Rig(HOST, (GPUS["RTX 3050"],) * 4)
    check_sound(plan_for("iq3_s", rig), flash_next("iq3_s"), rig)
    assert request_seconds("iq3_s", alone(rig, 0)) == float("inf")
