"""The choice to overlap against a made-up pair of stages, and its price in a plan."""

import random
from collections import Counter, deque
from dataclasses import replace

import pytest

from benchmarks.planning.sample_rigs import named_rig
from strata_placement.acceptance import Verdict
from strata_placement.draft_window import DraftWindow
from strata_placement.planner import make_replica_plans
from strata_placement.step_costs import Window
from tests.support.planning import alone, flash_next, parse_options, plan_for

pytestmark = pytest.mark.xdist_group("planner")

MOST = 7


def run(chance, slowed, may_overlap=True, are_copied=False):
    """A step beside a guess takes `slowed` times as long. Returns tokens a second, and the share that overlapped."""
    chooser, generator, in_flight = DraftWindow(MOST, are_copied), random.Random(0), deque([Window(0)] * 2)
    tokens, seconds, windows, was_held = 0, 0.0, Counter(), False
    for _ in range(3000):
        in_flight.append(chooser.choose(1, MOST, may_overlap))
        window = in_flight.popleft()
        has_guess = window.overlaps and (are_copied or not was_held)
        num_right = next((n for n in range(MOST + 1) if generator.random() >= chance), MOST + 1)
        share = 1 - 0.5 * was_held + has_guess * (slowed - 1)
        time = (1 + 0.15 * window.length) * share * generator.lognormvariate(0, 0.1)
        was_held, accepted = has_guess and num_right > window.length, min(num_right, window.length)
        chooser.observe([Verdict(window.length, (), accepted)], time, was_held if window.overlaps else None)
        tokens, seconds = tokens + 1 + accepted, seconds + time
        windows[window.overlaps] += 1
    return tokens / seconds, windows[True] / windows.total()


@pytest.mark.parametrize(("chance", "are_copied", "gain"), [(0.72, False, 1.08), (0.98, True, 1.25)])
def test_windows_overlap_where_the_stages_do_not_slow_each_other(chance, are_copied, gain):
    rate, share = run(chance, 1.0, are_copied=are_copied)
    assert share > 0.8
    assert rate > gain * run(chance, 1.0, False, are_copied)[0]


@pytest.mark.parametrize(("chance", "are_copied"), [(0.3, False), (0.72, False), (0.98, True)])
def test_stages_that_take_turns_at_one_gpu_only_try_it(chance, are_copied):
    rate, share = run(chance, 1.5, are_copied=are_copied)
    assert 0 < share < 0.1
    assert rate > 0.96 * run(chance, 1.5, False, are_copied)[0]


def test_an_equal_pair_gets_room_for_two_windows_and_keeps_it(tmp_path):
    rig = named_rig("equal-pair")
    plan, in_turn = plan_for("iq3_s", rig, tmp_path), plan_for("iq3_s", rig, draft_tokens=3)

    assert (plan.overlaps, plan.draft_tokens, in_turn.overlaps) == (True, 7, False)
    assert 1.05 < plan.predicted.decode_tps / in_turn.predicted.decode_tps < 1.2
    assert any("Windows of 3 drafts overlap" in reason for reason in plan.reasons)
    again = plan_for("iq3_s", rig, tmp_path)
    assert again.overlaps and not again.change


def test_no_overlap_is_planned_where_the_server_would_make_none():
    pair = named_rig("equal-pair")
    plans = [plan_for("iq3_s", pair, **flags) for flags in ({"draft_tokens": 7}, {"mtp": "off"})]
    plans += [plan_for("iq3_s", pair, workload="batch", max_num_seqs=8), plan_for("iq3_s", alone(pair, 0))]
    four = replace(pair, gpus=pair.gpus * 2, host=replace(pair.host, ram_gib=256))
    plans += make_replica_plans(flash_next("iq3_s"), four, parse_options({"max_model_len": 32768}), 2)

    assert not any(plan.overlaps for plan in plans)
    assert [plan.draft_tokens > 3 for plan in plans] == [True] + [False] * 5


def test_a_helper_on_a_quick_link_is_worth_more_than_one_that_cannot_follow_the_text(monkeypatch):
    def gain(link):
        rig = named_rig("tight-pair")
        rig = replace(rig, gpus=(rig.gpus[0], replace(rig.gpus[1], link_gbps=link)))
        rate = plan_for("q4_k_xl", rig, helpers="1").predicted.decode_tps
        with monkeypatch.context() as patch:
            patch.setattr("strata_placement.cost.calibration.HELPER_SLOT_WORTH", ((1, 0.39), (16, 0.39)))
            return rate / plan_for("q4_k_xl", rig, helpers="1").predicted.decode_tps

    assert gain(26.0) > 1.1
    assert gain(1.6) == pytest.approx(1)
