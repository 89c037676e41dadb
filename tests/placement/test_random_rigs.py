"""What must hold on any machine."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest

from benchmarks.planning.sample_rigs import GPUS, random_rig
from strata_placement.errors import PlanError
from tests.support.planning import check_sound, choices, flash_next, plan_for, request_seconds

pytestmark = pytest.mark.xdist_group("planner")


def random_case(seed, num_gpus):
    """Its first card can hold the model alone."""
    generator = random.Random(seed)
    rig = random_rig(generator, num_gpus)
    first = replace(GPUS[generator.choice(["RTX 3090", "RTX 4090"])], link_gbps=rig.gpus[0].link_gbps)
    flags = {
        "workload": generator.choice(["chat", "agent"]),
        "max_model_len": generator.choice([4096, 32768, 131072]),
        "reserve": f"{generator.choice([0, 700, 2000])}MiB",
    }
    return generator.choice(["iq3_s", "q4_k_xl"]), replace(rig, gpus=(first, *rig.gpus[1:])), flags


@pytest.mark.parametrize("seed", range(21))
def test_no_card_is_over_budget_and_listing_order_is_irrelevant(seed):
    pack, rig, flags = random_case(seed, 8 if seed == 0 else 2 + seed % 5)
    plan = plan_for(pack, rig, **flags)
    check_sound(plan, flash_next(pack), rig)
    shuffled = replace(rig, gpus=tuple(random.Random(seed).sample(rig.gpus, len(rig.gpus))))
    assert choices(plan_for(pack, shuffled, **flags)) == choices(plan)


@pytest.mark.parametrize("seed", range(100, 112))
def test_an_added_card_never_makes_the_prediction_worse(seed):
    generator = random.Random(seed)
    rig, pack = random_rig(generator, 7 if seed == 100 else 5), generator.choice(["iq3_s", "q4_k_xl"])
    workload = generator.choice(["chat", "agent", "batch"])
    times = [
        request_seconds(pack, replace(rig, gpus=rig.gpus[: count + 1]), workload=workload, max_num_seqs=8)
        for count in range(len(rig.gpus))
    ]
    assert times[-1] < float("inf")
    assert all(after <= before + 1e-6 for before, after in pairwise(times))


@pytest.mark.parametrize("seed", range(200, 204))
def test_no_forced_split_of_a_pair_beats_the_search(seed):
    pack, rig, flags = random_case(seed, 2)
    rig = replace(rig, gpus=(rig.gpus[0], replace(GPUS["RTX 4080 SUPER"], link_gbps=rig.gpus[1].link_gbps)))
    forced = [
        request_seconds(pack, rig, gpus=order, gpu_order="as-given", split=cut, **flags)
        for order in ("0,1", "1,0")
        for cut in range(2 + seed % 3, 48, 3)
    ]
    assert request_seconds(pack, rig, helpers="none", **flags) <= min(forced) + 1e-6 < float("inf")


def test_a_model_of_few_layers_takes_no_more_stages_than_it_can_fill():
    model = flash_next("iq3_s")
    rig = replace(random_rig(random.Random(0), 1), gpus=(GPUS["RTX 4090"],) * 5)
    for count in (2, 3, 5):
        short = replace(model, layers=model.layers[:count])
        plan = plan_for(short, rig)
        assert [layer for stage in plan.stages for layer in stage.layers] == list(range(count))
    with pytest.raises(PlanError, match="no layer 5"):
        plan_for(short, rig, split="5")
