import pytest
from prometheus_client.samples import Sample

from benchmarks.harness.endpoint import Completion
from benchmarks.reliability.stages import compare_ledgers, send_mixed
from strata_placement.sizes import MIB


class Walker:
    """Its seventh reply skips a token."""

    def __init__(self):
        self.prompts = []

    def complete(self, prompt, length, **extra):
        self.prompts.append(prompt)
        first = prompt.stop + (len(self.prompts) == 7)
        return Completion(list(range(first, first + length)), "", [], [])


def test_every_reply_is_checked():
    server = Walker()
    (misstep,) = send_mixed(server, 50, vocab=32768, longest_prompt=4000)
    assert f"from id {server.prompts[6][0]}:" in misstep
    assert len(server.prompts) == 50 and min(map(len, server.prompts)) < 16 < 2000 < max(map(len, server.prompts))


def test_each_stages_ledger_is_compared_as_a_share_of_its_cap():
    predicted = {"dense": 1000, "runtime": 1300, "conversations": 500, "slots": 6500}
    plan = {"stages": [{"ledger_mib": predicted, "budget_mib": 10_000}] * 2}
    ledgers = [predicted | {"conversations": 0, "slots": 7000}, predicted | {"runtime": 1700, "slots": 6300}]
    samples = [
        Sample("strata_vram_ledger_bytes", {"stage": str(stage), "item": item}, mib * MIB)
        for stage, ledger in enumerate(ledgers)
        for item, mib in ledger.items()
    ]

    rows = compare_ledgers(plan, samples)

    assert [row.error for row in rows] == [0, 0, 0, 0, -0.04, 0.02]
    assert [row.name for row in rows if not row.holds] == ["Stage 1, runtime, MiB"]
    with pytest.raises(ValueError, match="the plan's 2 stages"):
        compare_ledgers(plan, samples[:4])
