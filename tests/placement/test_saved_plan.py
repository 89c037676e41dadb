import json
from dataclasses import replace

import pytest

from benchmarks.planning.sample_rigs import GPUS, H200, named_rig
from strata_placement.options import PlanOptions
from strata_placement.planner import make_plan
from strata_placement.rig import Rig
from tests.support.planning import alone, choices, flash_next, plan_for

pytestmark = pytest.mark.xdist_group("planner")

PAIR = named_rig("equal-pair")


def saved_file(state_dir):
    [path] = (state_dir / "plans").glob("*.json")
    return path


def with_links(rig, *links):
    return replace(rig, gpus=tuple(replace(gpu, link_gbps=link) for gpu, link in zip(rig.gpus, links, strict=True)))


def test_a_plan_within_a_tenth_of_the_best_is_kept_and_not_rewritten(tmp_path):
    first = plan_for("q4_k_xl", with_links(PAIR, 26, 20), tmp_path)
    written = saved_file(tmp_path).read_bytes()
    kept, best = (plan_for("q4_k_xl", with_links(PAIR, 20, 26), folder) for folder in (tmp_path, None))
    assert kept.summary == first.summary != best.summary
    assert kept.change is None and "saved plan is kept" in kept.reasons[0]
    assert best.predicted.request_s < kept.predicted.request_s <= 1.1 * best.predicted.request_s
    assert kept.runners_up[0].summary == best.summary
    assert saved_file(tmp_path).read_bytes() == written and json.loads(written)["version"] == 1
    assert [path.name for path in (tmp_path / "plans").iterdir()] == [saved_file(tmp_path).name]


def test_a_plan_that_has_become_slow_is_replaced_once(tmp_path):
    rig = replace(PAIR, gpus=(PAIR.gpus[0], GPUS["RTX 3090"]))
    plan_for("q4_k_xl", rig, tmp_path)
    slow = with_links(rig, 1, 26)
    changed, again = (plan_for("q4_k_xl", slow, tmp_path) for _ in range(2))
    assert "% more than with the best plan" in changed.change and changed.change in changed.reasons
    assert choices(changed) == choices(again) == choices(plan_for("q4_k_xl", slow))
    assert again.change is None


def test_a_plan_that_no_longer_fits_is_replaced(tmp_path):
    rig = named_rig("fast-small-turing-big")
    assert plan_for("iq3_s", rig, tmp_path).draft_tokens
    flags = {"max_model_len": 262144, "kv_cache_dtype": "fp8", "kv_resident": "all", "reserve": "1GiB"}
    longer = plan_for("iq3_s", rig, tmp_path, **flags)
    assert "no longer fits. GPU 0 (RTX 4070 Ti)" in longer.change and not longer.draft_tokens


def test_an_added_card_changes_the_plan_only_if_it_is_worth_it(tmp_path):
    plan_for("q4_k_xl", alone(PAIR, 0), tmp_path)
    assert plan_for("q4_k_xl", replace(PAIR, gpus=(GPUS["RTX 3050"], PAIR.gpus[0])), tmp_path).idle == (0,)
    assert plan_for("q4_k_xl", PAIR, tmp_path).change


@pytest.mark.parametrize("name", ["one-slow-link", "tight-pair", "noisy-link"])
def test_the_saved_plan_follows_cards_that_change_places(tmp_path, name):
    rig = named_rig(name)
    first = plan_for("iq3_s", rig, tmp_path)
    moved = plan_for("iq3_s", replace(rig, gpus=rig.gpus[::-1]), tmp_path)
    assert moved.change is None and choices(moved) == choices(first)


def test_a_uuid_tells_a_swapped_card_of_the_same_kind(tmp_path):
    before, after = (Rig(PAIR.host, (replace(PAIR.gpus[0], uuid=uuid),)) for uuid in ("GPU-aa", "GPU-bb"))
    plan_for("iq3_s", before, tmp_path)
    assert "removed, swapped" in plan_for("iq3_s", after, tmp_path).change


def test_overrides_outrank_the_saved_plan(tmp_path):
    auto = plan_for("q4_k_xl", PAIR, tmp_path)
    forced = plan_for("q4_k_xl", PAIR, tmp_path, split=auto.split[0] + 1)
    assert forced.split == (auto.split[0] + 1,) and "--strata-split has changed" in forced.change
    assert plan_for("q4_k_xl", PAIR, tmp_path).split == auto.split
    assert plan_for("q4_k_xl", PAIR, tmp_path, mtp="off").draft_tokens == 0
    for order in ([0, 1], [1, 0]):
        plan = plan_for("q4_k_xl", PAIR, tmp_path, gpus="{},{}".format(*order), gpu_order="as-given")
        assert [stage.card.index for stage in plan.stages] == order


def test_parts_of_one_gpu_keep_their_roles(tmp_path):
    first, second = (plan_for("iq3_s", H200, tmp_path, gpus="0:12GiB,0:22GiB") for _ in range(2))
    assert second.change is None and second.stages == first.stages


def test_each_model_has_its_own_plan(tmp_path):
    for pack in ("iq3_s", "q4_k_xl"):
        assert plan_for(pack, PAIR, tmp_path).change is None
    assert len(list((tmp_path / "plans").iterdir())) == 2


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:100], "is damaged"),
        (lambda text: "", "is damaged"),
        (lambda text: "[" * 100_000, "is damaged"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "is not of version 1"),
        (lambda text: text.replace('"num_layers": ', '"num_layers": 1'), "no split of 48 layers"),
        (lambda text: text.replace('"prefill_chunk": ', '"prefill_chunk": -'), "prefill_chunk"),
    ],
)
def test_a_damaged_plan_is_set_aside(tmp_path, damage, cause):
    first = plan_for("q4_k_xl", PAIR, tmp_path)
    path = saved_file(tmp_path)
    path.write_text(damaged := damage(good := path.read_text()))
    plan = plan_for("q4_k_xl", PAIR, tmp_path)
    assert cause in plan.warnings[0] and "set aside" in plan.warnings[0] and choices(plan) == choices(first)
    assert (path.with_suffix(".damaged").read_text(), path.read_text()) == (damaged, good)


def test_a_state_folder_that_cannot_be_written_gives_a_warning(tmp_path):
    (tmp_path / "file").touch()
    [warning] = plan_for("q4_k_xl", PAIR, tmp_path / "file").warnings
    assert "cannot be saved" in warning and "--strata-state-dir" in warning


def test_a_dry_run_writes_nothing(tmp_path):
    make_plan(flash_next("iq3_s"), PAIR, PlanOptions(), tmp_path, saves=False)
    assert not list(tmp_path.iterdir())


def test_a_lone_stages_chunk_is_not_held_to_a_start_beside_another_program(tmp_path):
    idle = Rig(PAIR.host, (GPUS["RTX 4090"],))
    crowded = plan_for("iq3_s", replace(idle, gpus=(replace(idle.gpus[0], used_mib=8000),)), tmp_path, draft_tokens=2)
    plan = plan_for("iq3_s", idle, tmp_path, draft_tokens=2)
    assert plan.prefill_chunk == 32768 > 1.5 * crowded.prefill_chunk and "longer prompt chunk" in plan.change
