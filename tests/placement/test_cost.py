"""The cost model against what was measured, and the directions in which it must move."""

import random
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.planning.sample_rigs import GPUS, H200, RUNS, SLOTS, named_rig
from strata_placement import estimates
from strata_placement.cost import routing
from strata_placement.ledger import PromptCost, conversation_limit, room_for
from strata_placement.sizes import GIB, MIB, parse_size
from tests.support.planning import alone, flash_next, plan_for

pytestmark = pytest.mark.xdist_group("planner")

ONE_CARD = alone(named_rig("tight-pair"), 0)  # short of VRAM, link, cores and RAM alike


@pytest.mark.parametrize("run", RUNS, ids=str)
def test_predictions_match_the_measured_runs(run):
    predicted = plan_for("iq3_s", run.rig, gpus=f"0:{run.cap}", max_num_seqs=16).predicted
    assert predicted.decode_tps == pytest.approx(run.decode_tps, rel=0.1)
    assert predicted.prefill_tps == pytest.approx(run.prefill_tps, rel=0.1)


@pytest.mark.parametrize(("cap", "slots"), SLOTS.items())
def test_slots_match_the_measured_runs(cap, slots):
    """Those had graphs of up to 64 tokens."""
    stage = plan_for("iq3_s", H200, gpus=f"0:{cap}", cpu_share="0", mtp="off", max_num_seqs=16).stages[0]
    standing = estimates.standing_bytes(flash_next("iq3_s"), stage.standing_tokens)
    assert abs((stage.working_slots - slots) * stage.ledger.slots / stage.slots + standing) < 0.03 * parse_size(cap)


@pytest.mark.parametrize(
    ("cap", "link_gbps", "flags", "num_tokens"),
    [
        ("12GiB", 53, {}, 64),
        ("16GiB", 53, {}, 256),
        ("24GiB", 53, {}, 768),
        ("16GiB", 26, {}, 64),
        ("24GiB", 26, {}, 256),
        ("24GiB", 53, {"ram": "34GiB"}, 64),
    ],
)
def test_prompts_get_graphs_where_those_are_worth_their_slots(cap, link_gbps, flags, num_tokens):
    rig = replace(H200, gpus=(replace(H200.gpus[0], link_gbps=link_gbps),))
    assert plan_for("iq3_s", rig, gpus=f"0:{cap}", **flags).stages[0].standing_tokens == num_tokens


def test_a_model_that_vllm_cannot_cut_has_those_graphs_memory_for_experts():
    cut = flash_next("iq3_s")
    with_graphs, without = (
        plan_for(model, H200, gpus="0:24GiB", draft_tokens=2).stages[0]
        for model in (cut, replace(cut, has_prompt_graphs=False))
    )

    assert (with_graphs.standing_tokens, without.standing_tokens) == (768, 64)
    assert with_graphs.ledger.runtime - without.ledger.runtime >= estimates.standing_bytes(cut, 768)


@pytest.mark.parametrize(("num_tokens", "measured_mib"), [(8192, 735), (145_600, 4022), (262_144, 6845)])
def test_conversations_match_what_vllm_allocates(num_tokens, measured_mib):
    stage = plan_for("iq3_s", H200, mtp="off", max_model_len=num_tokens).stages[0]
    assert stage.ledger.conversations / MIB == pytest.approx(measured_mib, rel=0.05)


def test_hit_rates_are_in_the_published_ranges():
    slots = np.array([0, 1600, 4500, 7100, 10000, 24576])
    hits = (1 - routing.miss_rate(flash_next("iq3_s"), slots / 24576)).round(2)
    assert (hits >= [0, 0.36, 0.72, 0.88, 0.92, 1]).all() and (hits <= [0, 0.5, 0.8, 0.9, 0.96, 1]).all()


@pytest.mark.parametrize("figure", ["vram_mib", "sms", "clock_ghz", "memory_gbps", "link_gbps"])
def test_a_better_card_is_faster(figure):
    gpu = ONE_CARD.gpus[0]
    better = replace(ONE_CARD, gpus=(replace(gpu, **{figure: 2 * getattr(gpu, figure)}),))
    assert plan_for("q4_k_xl", better).predicted.request_s < plan_for("q4_k_xl", ONE_CARD).predicted.request_s


@pytest.mark.parametrize("figure", ["ram_gib", "cores", "disk_gbps"])
def test_a_better_host_is_faster(figure):
    better = replace(ONE_CARD, host=replace(ONE_CARD.host, **{figure: 2 * getattr(ONE_CARD.host, figure)}))
    assert plan_for("q4_k_xl", better).predicted.request_s < plan_for("q4_k_xl", ONE_CARD).predicted.request_s


def test_a_slow_disk_is_named_as_the_limit():
    predicted = plan_for("q4_k_xl", replace(ONE_CARD, host=replace(ONE_CARD.host, disk_gbps=0.1))).predicted
    assert "disk" in predicted.decode_limit and "disk" in predicted.prefill_limit


def test_a_slow_helper_costs_no_more_than_its_fixed_price():
    slow = replace(GPUS["RTX 2080 Ti"], vram_mib=48000, memory_gbps=5.0, sms=1, link_gbps=0.05)
    helped = plan_for("q4_k_xl", replace(ONE_CARD, gpus=(*ONE_CARD.gpus, slow)), helpers="1").predicted
    unhelped = plan_for("q4_k_xl", ONE_CARD).predicted
    assert helped.decode_tps > 0.99 * unhelped.decode_tps
    assert helped.prefill_tps == pytest.approx(unhelped.prefill_tps)


def test_the_longest_context_is_the_last_that_fits():
    flags = {"mtp": "off", "gpus": "0:12GiB", "kv_resident": "all"}
    longest = plan_for("q4_k_xl", ONE_CARD, **flags).longest_context
    assert plan_for("q4_k_xl", ONE_CARD, **flags, max_model_len=longest).context == longest
    with pytest.raises(ValueError, match="is 1 MiB too little"):
        plan_for("q4_k_xl", ONE_CARD, **flags, max_model_len=longest + 2)


def test_the_planner_and_the_worker_agree_on_room_for_conversations():
    generator = random.Random(0)
    for _ in range(200):
        cost = PromptCost(generator.randrange(3 * GIB), generator.randrange(1, MIB))
        wanted = generator.randrange(MIB, 20 * GIB)
        room = int(room_for(wanted, cost.fixed, cost.per_token))
        assert conversation_limit(room - 4, cost) < wanted <= conversation_limit(room + 4, cost)


def test_drafts_stay_on_where_only_a_fresh_long_prompt_would_pay_for_them():
    rig, flags = replace(H200, host=replace(H200.host, disk_gbps=1.0)), {"gpus": "0:24GiB", "ram": "34GiB"}
    plan, plain = plan_for("iq3_s", rig, **flags), plan_for("iq3_s", rig, mtp="off", **flags)

    assert plan.draft_tokens and plan.predicted.decode_tps > 1.5 * plain.predicted.decode_tps
    assert plan.predicted.request_s > plain.predicted.request_s
