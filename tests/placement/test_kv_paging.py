"""When a plan pages Flash-Next's KV to RAM, and what that takes from whom."""

from dataclasses import replace

import pytest

from benchmarks.planning.sample_rigs import GPUS, H200
from strata_placement.errors import PlanError
from strata_placement.report.as_json import plan_as_json
from strata_placement.report.table import format_plan
from strata_placement.rig import Host, Rig
from strata_placement.sizes import GIB, MIB
from tests.support.planning import flash_next, plan_for

CONTEXT, TOKEN_BYTES = 262144, 13 * 2048  # of K and V, in twelve layers and the draft's


def plan(cap="12GiB", model="iq3_s", **flags):
    return plan_for(model, H200, **{"gpus": f"0:{cap}", "max_model_len": None, "max_num_seqs": None} | flags)


def test_12_gib_reaches_the_models_context_by_itself_and_more_with_yarn():
    paged, whole = plan(), plan(kv_resident="all")
    stretched = plan(model=replace(flash_next("iq3_s"), context=4 * CONTEXT), max_model_len="300K")

    assert whole.longest_context < CONTEXT // 2 and not whole.kv_paging
    assert (paged.longest_context, stretched.longest_context) == (CONTEXT, 307200)
    assert paged.draft_tokens == stretched.draft_tokens == whole.draft_tokens
    assert CONTEXT * TOKEN_BYTES < paged.kv_ram_bytes < 1.05 * CONTEXT * TOKEN_BYTES
    assert plan_as_json(paged)["kv_paging"] == {"resident_tokens": 16384, "ram_tokens": CONTEXT, "ram_gib": 6.69}
    assert "KV: 6,851 MiB of RAM for 262,144 tokens" in format_plan(paged) and not plan_as_json(whole)["kv_paging"]


@pytest.mark.parametrize(
    "flags",
    [
        {"max_model_len": "32K"},
        {"max_model_len": "32K", "kv_resident": "32K"},
        {"cap": "24GiB"},
        {"cap": "24GiB", "max_model_len": "128K"},
        {"ram": "40GiB"},
    ],
    ids=str,
)
def test_where_it_would_not_pay_the_plan_is_as_without(flags):
    ours, whole = plan(**flags), plan(**flags | {"kv_resident": "all"})

    assert not ours.kv_paging and replace(ours, reasons=()) == replace(whole, reasons=())


def test_a_full_context_that_fits_is_paged_if_it_would_slow_decode_and_requests_keep_their_room():
    paged, whole = (plan("24GiB", max_model_len=CONTEXT, kv_resident=each) for each in ("auto", "all"))

    assert paged.stages[0].slots > whole.stages[0].slots + 2500
    assert paged.kv_paging.ram_tokens > 1.5 * CONTEXT


@pytest.mark.parametrize("kv_type", ["auto", "fp8"])
def test_the_ledger_has_the_resident_cells_and_the_whole_index(kv_type):
    short, full = (
        plan(max_model_len=length, kv_resident="32K", kv_cache_dtype=kv_type, draft_tokens=3, max_num_seqs=1)
        for length in ("32K", CONTEXT)
    )
    added = full.stages[0].ledger.conversations - short.stages[0].ledger.conversations

    assert 0 <= added - (CONTEXT - 32768) * 13 * 64 < 40 * MIB


def test_by_itself_it_takes_only_ram_that_the_weights_leave_and_the_context_follows():
    weights = plan(kv_resident="all").ram_bytes + flash_next("iq3_s").embedding_bytes

    some, little = (plan(ram=f"{weights + spare * GIB}B") for spare in (5, 3))

    assert some.kv_ram_bytes <= 5 * GIB and some.disk_bytes == some.ram_cache_bytes == 0
    assert some.longest_context == some.kv_paging.ram_tokens > 180_000
    assert not little.kv_paging and "KV is not paged" in " ".join(little.reasons)


def test_a_context_that_is_asked_for_takes_its_ram_from_the_experts():
    paged, short = (plan(ram="40GiB", max_model_len=length) for length in (CONTEXT, "32K"))

    assert paged.ram_budgets[0] + paged.kv_ram_bytes == short.ram_budgets[0] == 40 * GIB


def test_each_stage_has_slots_for_all_of_one_layer():
    rig = Rig(Host(96, 16, 60, 3), (GPUS["RTX 3060"],) * 2)
    stages = plan_for("iq3_s", rig, split="4", max_model_len=CONTEXT, kv_resident="1K", mtp="off").stages

    assert all(stage.ledger.conversations > CONTEXT * 2048 for stage in stages)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"kv_resident": "all", "max_model_len": CONTEXT}, "too little.* leave out --strata-kv-resident"),
        ({"kv_resident": "4K", "max_model_len": CONTEXT, "ram": "4GiB"}, "needs 6,851 MiB of RAM.* raise --strata-ram"),
    ],
)
def test_refusals(flags, message):
    with pytest.raises(PlanError, match=message):
        plan(**flags)


def test_a_model_that_reads_all_its_kv_is_never_paged():
    dense = replace(flash_next("iq3_s"), attended_tokens=None)

    assert not plan(model=dense).kv_paging
    with pytest.raises(PlanError, match="needs sparse attention"):
        plan(model=dense, kv_resident="4K")
