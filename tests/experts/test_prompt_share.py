"""A middle-sized prompt's absent experts, shared between the link and the CPU."""

import itertools

import numpy as np
import pytest
import torch

from strata_kernels.cache.lookup import Counter
from strata_placement.deal import LaneSpeeds
from strata_placement.prompt_deal import PromptSpeeds, least_busy
from strata_vllm.experts.lanes.speeds import measure_further_pair
from tests.support.blocks import relative_error
from tests.support.experts import expected_output, random_step
from tests.support.runners import EXPERTS, TOP_K, counts, make_runner, run_step

SLOW_LINK = PromptSpeeds(
    LaneSpeeds(fetch=10.0, cpu=4.0, cpu_fixed=0.0), further_pair=4.0
)  # launching is free beside it
# Expert 9 is not routed to, 6 and 7 have a pair each, and 8 has two.
IDS = torch.tensor([[0, 1], [2, 3], [4, 5]] * 3 + [[6, 8], [7, 8]], dtype=torch.int32)


@pytest.fixture(autouse=True)
def short_long_prompts(monkeypatch):
    monkeypatch.setattr("strata_placement.cost.calibration.LONG_PAIRS_PER_EXPERT", 2)


def sharing_runner(device, slots_per_layer=0, speeds=SLOW_LINK, num_layers=2, **options):
    runner = make_runner(device, slots_per_layer, [("F16",) * 3] * num_layers, share=0.5, **options)
    runner.prompt_share.speeds[runner.originals[0].shape] = speeds
    return runner


@pytest.mark.parametrize("guesses", [IDS, IDS.flip(0), 9 - IDS], ids=["right", "reordered", "wrong"])
def test_only_routed_experts_move_and_the_cpu_takes_the_least_busy(guesses, device, monkeypatch):
    monkeypatch.setattr("strata_vllm.experts.lanes.prompt_share.guess_experts", lambda *args: guesses.to(device))
    runner, streamed = sharing_runner(device), []

    for index, layer in enumerate(runner.originals):
        x, _, weights = random_step(layer, len(IDS), TOP_K, seed=index)
        out = runner(index, x.to(device), IDS.to(device), weights.to(device))
        assert relative_error(out, expected_output(layer, x, IDS, weights)) < 1e-2
        streamed.append(counts(runner)[Counter.ON_CPU])

    # The CPU ends after 40 s with five experts, as the link does with the other four.
    assert streamed[0] == 1 + 1 + 2 + 3 + 3
    num_moved = runner.streaming.num_bytes // runner.originals[0].shape.num_bytes
    assert (num_moved == 2 * 4) == (guesses[0, 0] != 9)
    assert streamed[1] + counts(runner)[Counter.STREAMED] == 2 * IDS.numel()


def test_experts_on_disk_are_left_to_the_link(device, tmp_path):
    runner = sharing_runner(device, ram_file=tmp_path / "experts")
    runner.cache.store.warm(np.arange(2 * EXPERTS).reshape(2, -1).T.ravel())
    store, layer = runner.cache.store, runner.originals[0]
    x, _, weights = random_step(layer, len(IDS), TOP_K)
    num_in_ram = store.holds(0).sum()

    out = runner(0, x.to(device), IDS.to(device), weights.to(device))

    assert relative_error(out, expected_output(layer, x, IDS, weights)) < 1e-2
    assert store.holds(0)[:3].all() and not store.holds(0)[6:].any() and store.holds(0).sum() == num_in_ram
    assert counts(runner)[Counter.ON_CPU] == 4 * 3  # the link has the other five, and all the less busy ones


def test_a_quick_link_does_without_the_cpu(device):
    runner = sharing_runner(device, speeds=PromptSpeeds(LaneSpeeds(1e-5, 1e-9, 0), 1e-9), num_layers=1)

    run_step(runner, 10, seed=0)

    assert counts(runner)[Counter.ON_CPU] == 0
    assert measure_further_pair(runner.cache.store, runner.lane.team, 0, LaneSpeeds(1, 1, 1)) > 0


@pytest.mark.parametrize("seed", range(5))
def test_no_other_share_ends_sooner(seed):
    generator = np.random.default_rng(seed)
    pairs, offered = generator.integers(1, 9, 8), generator.random(8) < 0.8
    speeds, busy, most = PromptSpeeds(LaneSpeeds(*generator.random(3)), generator.random() / 4), generator.random(), 14

    def seconds(taken):
        cpu = sum(speeds.lanes.cpu + (count - 1) * speeds.further_pair for count in pairs[taken])
        link = (3 + (offered & ~taken).sum()) * speeds.lanes.fetch
        return max(link, busy + cpu + taken.any() * speeds.lanes.cpu_fixed) if pairs[taken].sum() <= most else np.inf

    taken = least_busy(speeds, pairs, offered, 3, busy, most)

    assert not (taken & ~offered).any()
    assert seconds(taken) == pytest.approx(
        min(seconds(offered & mask) for mask in itertools.product((False, True), repeat=8))
    )
