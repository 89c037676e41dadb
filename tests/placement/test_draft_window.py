"""The choice of length against a made-up engine whose steps are as uneven as real ones, and arrive as late."""

import random
from collections import Counter, deque

import pytest

from strata_placement.acceptance import Acceptance, Verdict
from strata_placement.draft_window import DraftWindow

MOST = 5
STALL_STEPS, MEMORY_STEPS = 4, 32  # recurrent states get memory for a longer window, and give it back later


class Engine:
    def __init__(self, seed, slope, num_requests=1):
        self.window, self.random = DraftWindow(MOST), random.Random(seed)
        self.slope, self.num_requests = slope, num_requests
        self.in_flight, self.mood, self.lengths = deque([0, 0]), 0.0, Counter()
        self.recent = deque([0], maxlen=MEMORY_STEPS)

    def cost(self, length):
        return 1 + self.slope * length**0.9

    def best_rate(self, chance):
        rates = (sum(chance**n for n in range(length + 1)) / self.cost(length) for length in range(MOST + 1))
        return self.num_requests * max(rates)

    def run(self, num_steps, chance):
        """Returns the rate that the lengths chosen are worth, with luck left out, as a share of the best fixed one."""
        tokens = seconds = 0.0
        for step in range(num_steps):
            self.in_flight.append(self.window.choose(self.num_requests, MOST).length)
            length = self.in_flight.popleft()
            self.lengths[length] += 1
            self.mood = 0.9 * self.mood + self.random.gauss(0, 0.04)
            time = self.cost(length) * (1 + self.mood) * self.random.lognormvariate(0, 0.1)
            held = max(self.recent)
            self.recent.append(length)
            stall = STALL_STEPS * (max(self.recent) != held)
            verdicts = [self.verify(length, chance) for _ in range(self.num_requests)]
            self.window.observe(verdicts, time + stall if step % 150 else None)
            tokens += self.num_requests * sum(chance**n for n in range(length + 1))
            seconds += self.cost(length) + stall
        return tokens / seconds / self.best_rate(chance)

    def verify(self, length, chance):
        num_accepted = next((n for n in range(length) if self.random.random() >= chance), length)
        return Verdict(length, (0.95,) * length, num_accepted)


@pytest.mark.parametrize("num_requests", [1, 8])
@pytest.mark.parametrize("slope", [0.08, 0.3, 0.7])
@pytest.mark.parametrize("chance", [0.2, 0.55, 0.72, 0.9])
def test_the_window_comes_within_a_few_per_cent_of_the_best_fixed_length(chance, slope, num_requests):
    shares = []
    for seed in range(4):
        engine = Engine(seed, slope, num_requests)
        engine.run(600, chance)
        shares.append(engine.run(600, chance))
    assert sum(shares) / len(shares) > 0.94


def test_drafting_stops_when_it_does_not_pay_and_returns_when_it_does():
    engine = Engine(0, slope=0.4)
    engine.run(1000, 0.1)
    assert engine.lengths[0] > 850
    engine.run(800, 0.9)
    assert engine.run(400, 0.9) > 0.95


def test_no_length_passes_what_has_a_graph():
    engine = Engine(0, slope=0.05)
    engine.run(200, 0.95)
    assert {engine.window.choose(1, most=2).length for _ in range(50)} == {2}


def test_drafts_of_a_confidence_that_is_seldom_accepted_are_dropped_but_still_sampled():
    window, generator = DraftWindow(1), random.Random(0)
    assert window.least_confidence(1, 1) == 0
    for _ in range(400):
        confidence = generator.choice([0.05, 0.15, 0.35, 0.95])
        window.observe([Verdict(1, (confidence,), generator.random() < (0.02 if confidence < 0.2 else 0.9))], None)

    bars = Counter(window.least_confidence(1, window.choose(1, 1).length) for _ in range(16))

    assert bars == {0.2: 14, 0.0: 2}


def test_a_draft_after_a_rejected_one_says_nothing_of_its_position():
    acceptance = Acceptance(2)
    for _ in range(300):
        acceptance.observe([Verdict(2, (0.9, 0.9), 2), Verdict(2, (0.9, 0.9), 0)])
    assert acceptance.tokens_per_step() == pytest.approx([1, 1.5, 2], abs=0.03)
