import random

from strata_placement.deal import MISS_COMPUTE_SECONDS, LaneSpeeds, deal_by_speed


def test_no_deal_is_predicted_to_be_slower_than_the_link_alone():
    generator = random.Random(0)
    for _ in range(200):
        speeds = LaneSpeeds(*(10 ** generator.uniform(-5, -3) for _ in range(3)))
        for misses, on_cpu in enumerate(deal_by_speed(speeds, 1e-4, 16).on_cpu):
            assert 0 <= on_cpu <= misses
            assert not on_cpu or speeds.cpu_fixed + on_cpu * speeds.cpu < misses * speeds.fetch + MISS_COMPUTE_SECONDS


def test_a_narrow_link_leaves_most_to_the_cpu_and_a_slow_cpu_gets_nothing():
    assert deal_by_speed(LaneSpeeds(fetch=1e-3, cpu=6e-5, cpu_fixed=3e-5), 1e-4, 8).on_cpu[8] >= 7
    assert not deal_by_speed(LaneSpeeds(fetch=4e-5, cpu=1e-3, cpu_fixed=3e-5), 1e-4, 8).on_cpu.any()
