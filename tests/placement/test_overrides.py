import re
from dataclasses import replace

import pytest

from benchmarks.planning.sample_rigs import GPUS, H200, named_rig
from strata_placement.errors import PlanError
from strata_placement.options import WORKLOADS, GpuChoice, PlanOptions
from strata_placement.rig import Rig
from strata_placement.sizes import GIB, MIB
from strata_vllm.errors import StrataError
from tests.support.planning import flash_next, parse_options, plan_for

pytestmark = pytest.mark.xdist_group("planner")

NAMES = ("RTX 4090", "RTX 3090", "RTX 2080 Ti", "GTX 1080 Ti", "RTX 4070")
RIG = Rig(named_rig("equal-pair").host, tuple(replace(GPUS[name], uuid=f"GPU-a{i}f0") for i, name in enumerate(NAMES)))


def layout(plan):
    return [role.card.index for role in plan.stages], plan.split, sorted(role.card.index for role in plan.helpers)


def test_values_as_people_type_them():
    given = {
        "gpus": " 1 : 11.5gb, gpu-A0 ", "split": " 16 , 32", "gpu_order": "As_Given", "helpers": "NONE",
        "workload": "Agent", "reserve": "1G, 500 MiB", "ram": "AUTO", "cpu_share": "40%", "cpu_threads": 6,
        "mtp": "Off", "draft_tokens": None, "max_model_len": "32K", "kv_cache_dtype": "FP8",
    }  # fmt: skip
    assert parse_options(given) == PlanOptions(
        gpus=(GpuChoice("1", 11776 * MIB), GpuChoice("gpu-A0")), split=(16, 32), keeps_order=True, helpers=(),
        workload="agent", reserve=(GIB, 500 * MIB), cpu_share=0.4, cpu_threads=6, mtp="off", max_model_len=32768,
        kv_cache_dtype="fp8",
    )  # fmt: skip
    assert [parse_options({"max_model_len": text}).max_model_len for text in ("25.6k", "-1")] == [25600, None]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"gpus": ""}, "--strata-gpus: '' is not a card's index or UUID"),
        ({"gpus": "0,,1"}, "--strata-gpus: '' is not"),
        ({"gpus": "0:12"}, "--strata-gpus: '12' has no unit"),
        ({"gpus": "7"}, "--strata-gpus: '7' matches 0 cards. Choose from 0 (RTX 4090), 1"),
        ({"gpus": "GPU-a"}, "'GPU-a' matches 5 cards"),
        ({"gpus": "0,GPU-a0"}, "lists GPU 0 (RTX 4090) more than once"),
        ({"gpus": "0:16GiB,0:16GiB"}, "asks for 32.0 GiB of GPU 0 (RTX 4090), which has 24,564 MiB"),
        ({"gpus": "0:1G," * 8 + "0:1G"}, "names 9 cards, and a plan has at most 8"),
        ({"gpus": "0:6GiB"}, "is capped at 6,144 MiB, which is"),
        ({"gpus": "2,3"}, "No card can run the model's layers. GPU 2 (RTX 2080 Ti) cannot: it is a Turing card"),
        ({"split": "half"}, "--strata-split: 'half' is not a split"),
        ({"split": "30,20"}, "leaves a stage with no layer"),
        ({"split": "0"}, "leaves a stage with no layer"),
        ({"split": "48"}, "there is no layer 48. Cut from 1 to 47"),
        ({"split": "24", "gpus": "0,2"}, "makes 2 stages, but only 1 of the cards can be one. GPU 2"),
        ({"split": "4", "gpus": "0,4:8GiB", "gpu_order": "as-given"}, "GPU 4 (RTX 4070) is capped at 8,192 MiB"),
        ({"gpu_order": "fast"}, "--strata-gpu-order: 'fast' is not a choice. Write one of auto, as-given"),
        ({"helpers": "all"}, "--strata-helpers: 'all' is not"),
        ({"helpers": "3"}, "GPU 3 (GTX 1080 Ti) cannot be a helper: it has compute capability 6.1"),
        ({"helpers": "1", "gpus": "0,1:1GiB"}, "cannot be a helper: it has 479 MiB too little"),
        ({"helpers": "1", "gpus": "0,2"}, "'1' is not among the cards of --strata-gpus"),
        ({"helpers": "1,1"}, "names GPU 1 (RTX 3090) twice"),
        ({"helpers": "0", "gpus": "0"}, "GPU 0 (RTX 4090) cannot: --strata-helpers names it"),
        ({"workload": "code"}, "Write one of chat, agent, batch"),
        ({"reserve": "1G,1G"}, "--strata-reserve gives 2 sizes for 5 cards"),
        ({"ram": "10GiB", "ram_cache": "10GiB"}, "experts leave only 8,940 MiB of --strata-ram. Lower it."),
        ({"ram": "100MiB"}, "--strata-ram is 100 MiB, but one layer's experts take"),
        ({"cpu_share": "1.5"}, "--strata-cpu-share: '1.5' is not a share"),
        ({"cpu_threads": "33"}, "--strata-cpu-threads is 33, but the host has 32 cores"),
        ({"draft_tokens": "8"}, "--strata-draft-tokens: '8' is not a number of drafts. Write auto, or 0 to 7"),
        ({"draft_tokens": "2", "mtp": "off"}, "but --strata-mtp is off"),
        ({"max_model_len": "0"}, "--max-model-len: '0' is not a context length"),
        ({"max_model_len": "1M"}, "--max-model-len is 1,048,576, but the model's context is 262,144"),
        ({"max_num_seqs": "0"}, "--max-num-seqs: '0' is not a whole number"),
        ({"kv_cache_dtype": "q8_0"}, "--kv-cache-dtype: 'q8_0' is not a choice"),
        ({"splits": "2"}, "no setting 'splits'"),
    ],
    ids=str,
)
def test_a_wrong_override_is_refused(flags, message):
    with pytest.raises((PlanError, StrataError), match=re.escape(message)):
        plan_for("iq3_s", RIG, **flags)


def test_what_the_host_or_the_model_lacks_is_refused():
    with pytest.raises(PlanError, match=r"the host has 32 GiB, which is 11,264 MiB too little\. Lower --strata-ram"):
        plan_for("iq3_s", named_rig("too-small"), ram="40GiB")
    with pytest.raises(PlanError, match="needs an MTP block"):
        plan_for(replace(flash_next("iq3_s"), draft=None), RIG, draft_tokens=2)
    with pytest.raises(PlanError, match=r"There are 10 cards\. Choose 1 to 8 with --strata-gpus"):
        plan_for("iq3_s", replace(RIG, gpus=RIG.gpus * 2))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"gpus": "GPU-A1"}, ([1], (), [])),
        ({"gpus": "4,1,0", "gpu_order": "as-given", "split": "3,45"}, ([4, 1, 0], (3, 45), [])),
        ({"gpus": "1,2,0", "gpu_order": "as-given", "split": "40", "helpers": "2"}, ([1, 0], (40,), [2])),
        ({"gpus": "4,0,1", "helpers": "0,1"}, ([4], (), [0, 1])),
        ({"gpus": "4,2", "helpers": "none"}, ([4], (), [])),
    ],
    ids=str,
)
def test_overrides_are_followed_however_slow(flags, expected):
    assert layout(plan_for("iq3_s", RIG, **flags)) == expected


def test_a_cap_above_what_the_card_has_is_only_a_bound():
    (capped,), (free,) = (plan_for("iq3_s", RIG, gpus=gpus).stages for gpus in ("4:12GiB", "4"))
    assert (capped.ledger, capped.card.cap, capped.card.is_capped) == (free.ledger, 12 * GIB, False)


def test_with_no_context_given_a_short_one_will_do():
    plan = plan_for("iq3_s", RIG, gpus="0:8900MiB", workload="agent", max_model_len=None)
    assert plan.context == 4096 and "33,280 tokens do not fit" in plan.warnings[0]


def test_a_given_order_leaves_the_cuts_to_the_search():
    for order in ([0, 1], [1, 0]):
        plan = plan_for("iq3_s", RIG, gpus="{},{}".format(*order), gpu_order="as-given", helpers="none")
        assert layout(plan)[0] == order


def test_each_card_keeps_its_own_reserve_and_cap():
    plan = plan_for("q4_k_xl", RIG, gpus="1,0:20GiB", reserve="3GiB,100MiB", split="24")
    by_gpu = {stage.card.index: (stage.ledger.total, stage.free_bytes) for stage in plan.stages}
    assert by_gpu[0] == pytest.approx((20 * GIB, 100 * MIB), abs=4)
    assert by_gpu[1] == pytest.approx((24 * GIB, 3 * GIB), abs=4)


def test_one_gpu_can_be_two_cards():
    stages = plan_for("iq3_s", H200, gpus="0:12GiB,0:22GiB", gpu_order="as-given", split="16").stages
    assert [stage.card.budget for stage in stages] == [12 * GIB, 22 * GIB]
    plan = plan_for("iq3_s", H200, gpus="0:12GiB,0:10GiB", helpers="1")
    assert (plan.stages[0].card.budget, plan.helpers[0].card.budget) == (12 * GIB, 10 * GIB)
    assert any("share a GPU" in reason for reason in plan.reasons)


def test_drafting_flags():
    assert [plan_for("iq3_s", RIG, gpus="0", draft_tokens=count).draft_tokens for count in (0, 1, 7)] == [0, 1, 7]
    off = plan_for("iq3_s", RIG, gpus="0", mtp="off")
    assert (off.draft_tokens, off.stages[0].draft_bytes, off.stages[0].num_experts) == (0, 0, 24576)


def test_a_draft_that_does_not_fit_is_dropped_only_if_it_was_not_asked_for():
    flags = {"gpus": "4:11950MiB", "max_model_len": 262144, "kv_cache_dtype": "fp8", "kv_resident": "all"}
    plan = plan_for("iq3_s", RIG, **flags)
    assert plan.draft_tokens == 0 and any(reason.startswith("Drafting is off") for reason in plan.reasons)
    with pytest.raises(PlanError, match="set --strata-mtp off"):
        plan_for("iq3_s", RIG, mtp="mtp-model.gguf", **flags)


def test_host_flags_change_the_prediction():
    auto = plan_for("iq3_s", RIG, gpus="4")
    for flags in ({"cpu_share": 0}, {"cpu_share": 1}, {"cpu_threads": 2}, {"ram": "10GiB"}):
        assert plan_for("iq3_s", RIG, gpus="4", **flags).predicted.decode_tps < auto.predicted.decode_tps
    assert 8 * GIB < plan_for("iq3_s", RIG, gpus="4", ram="10GiB").ram_bytes < 9 * GIB  # less the embedding and ring


def test_the_workload_sets_the_mix():
    chat, agent, batch = (plan_for("iq3_s", RIG, gpus="0", workload=each, max_num_seqs=4) for each in WORKLOADS)
    assert agent.workload.prompt_tokens == 32768 - 512 and agent.predicted.request_s > chat.predicted.request_s
    assert batch.workload.num_requests == 4 and batch.predicted.decode_tps > chat.predicted.decode_tps


def test_idle_conversations_take_ram_from_the_experts_only_if_asked_to():
    def ram_of(ram_gib, **flags):
        plan = plan_for("iq3_s", replace(RIG, host=replace(RIG.host, ram_gib=ram_gib)), gpus="4", **flags)
        return plan.ram_cache_bytes, plan.disk_bytes

    (ample, _), (some, on_disk), (none, short) = ram_of(256), ram_of(64), ram_of(32)

    assert ample == 8 * GIB and GIB < some < 8 * GIB and not on_disk and not none and short
    assert ram_of(256, ram_cache="off") == (0, 0) and ram_of(256, ram="20GiB")[0] == 0
    assert ram_of(32, ram_cache="2GiB") == (2 * GIB, pytest.approx(short + 2 * GIB, abs=100))
