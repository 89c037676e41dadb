"""Experts moving between a card, RAM and the disk, through the real look-up, mailbox and fetch."""

import ctypes
import random
from unittest import mock

import numpy as np
import pytest
import torch

from strata_kernels.cache.lookup import Counter
from strata_kernels.experts.compute import ExpertPass
from strata_kernels.host import mailbox
from strata_kernels.host.cpu_team import CpuTeam
from strata_placement.deal import deal_by_share
from strata_vllm.device.host_memory import HostMemory
from strata_vllm.experts import budgeted_store, gpu_runner
from strata_vllm.experts.budgeted_store import BudgetedStore
from strata_vllm.experts.cache import ExpertCache
from strata_vllm.experts.gpu_runner import GpuExperts
from strata_vllm.experts.lanes.host import HostLane
from strata_vllm.experts.tiers import Tiers
from tests.support.blocks import relative_error
from tests.support.experts import expected_output, on_disk, random_layer, random_step
from tests.support.host_driver import driver_for
from tests.support.stalled_lane import running_clock, stalled

EXPERTS, TOP_K, SLOT_BYTES = 12, 2, 6 * 4096
# The first and last layers' experts share slots, though their matrices lie differently in them.
TYPES = (("F32", "F16", "F16"), ("F16",) * 3, ("F16", "F16", "F32"))


class Rig:
    """Sizes are in experts of each layer."""

    def __init__(self, device, file, monkeypatch, on_card, in_ram, share=0.0, types=TYPES):
        monkeypatch.setattr(budgeted_store, "_CHUNK_BYTES", 4 * SLOT_BYTES)
        monkeypatch.setattr("strata_placement.cost.calibration.LONG_PAIRS_PER_EXPERT", 2)
        driver, self.device, self.on_card = driver_for(device), device, on_card
        self.host, self.layers = HostMemory(driver), [
            random_layer(HostMemory(None), EXPERTS, kinds, seed=seed) for seed, kinds in enumerate(types)
        ]  # fmt: skip
        budget = (EXPERTS + in_ram * len(types)) * SLOT_BYTES + 1
        self.store = BudgetedStore(on_disk(self.layers, file), self.host, budget)
        self.cache = ExpertCache(driver, self.store)
        team = CpuTeam([layer.shape for layer in self.layers], EXPERTS, 1) if share else None
        self.lane = HostLane(self.store, team, self.host, torch.bfloat16, 16, TOP_K)
        self.runner = GpuExperts(driver, self.cache, TOP_K, 4, self.lane)
        self.tiers, ranking = Tiers(driver, self.runner), np.arange(len(types) * EXPERTS).reshape(-1, EXPERTS).T.ravel()
        for index in range(len(types)):
            self.cache.set_deal(index, deal_by_share(share, EXPERTS))
        self.store.warm(ranking)
        self.resize(on_card)
        self.cache.start_from(ranking)
        self.tiers.open(ranking)

    def resize(self, on_card):
        self.tiers.wait_until_idle()
        for pool in self.cache.pools:
            wanted = on_card * len(pool.layers)
            (self.cache._shrink if wanted < pool.num_slots else self.cache._grow)(pool, wanted)
        self.tiers.note_holders()

    def step(self, num_tokens, seed, computes=False):
        """The interpreter is slow to compute, and what is computed from has its own check."""
        for index, layer in enumerate(self.layers):
            step = random_step(layer, num_tokens, TOP_K, seed=10 * seed + index)
            if computes or self.device.type == "cuda":
                out = self.runner(index, *(tensor.to(self.device) for tensor in step)).cpu()  # which waits for it
                assert self.lane.late_part or relative_error(out, expected_output(layer, *step)) < 1e-2
                continue
            with (
                mock.patch.multiple(ExpertPass, run_decode=mock.DEFAULT, run_range=mock.DEFAULT),
                mock.patch.object(gpu_runner, "combine"),
            ):
                self.runner(index, *step)

    def check(self):
        """Every copy is the file's. Returns masks of what the card and RAM hold."""
        self.tiers.wait_until_idle()
        self.store.locate(0, np.arange(0), keep=False)
        on_card, in_ram = ~self.cache.absent_experts(), np.stack([self.store.holds(i) for i in range(len(self.layers))])
        for index, layer in enumerate(self.layers):
            slots = self.cache.pool_of(index).range.tensor.view(-1, layer.shape.num_bytes)
            addresses = self.store.locate(index, np.flatnonzero(in_ram[index]), keep=False)
            for expert, slot in enumerate(self.cache.lookups[index].slots.tolist()):
                original = b"".join(blocks.numpy().tobytes() for blocks, _ in layer.blocks(expert))
                assert slot < 0 or slots[slot].cpu().numpy().tobytes() == original
                if in_ram[index, expert]:
                    found = map(ctypes.string_at, addresses[:, expert].tolist(), layer.shape.matrix_bytes)
                    assert b"".join(found) == original
        return on_card, in_ram


@pytest.fixture
def make_rig(device, tmp_path, monkeypatch):
    return lambda *args, **options: Rig(device, tmp_path / "experts", monkeypatch, *args, **options)


def test_a_card_and_ram_that_add_up_never_read_the_disk_again(make_rig):
    rig = make_rig(on_card=6, in_ram=10, share=0.5)
    assert np.logical_or(*rig.check()).all()
    bytes_read = rig.store.layout.bytes_read

    for seed, num_tokens in enumerate([1, 2, 1, 2, 1, 6]):
        rig.step(num_tokens, seed, computes=seed == 4)
    rig.resize(3)  # a loan, for which RAM has room

    assert np.logical_or(*rig.check()).all()
    assert rig.cache.counters[Counter.EVICTIONS] > 10 and rig.store.layout.bytes_written_back > 0
    assert (rig.store.layout.bytes_read, rig.store.layout.found_on_disk) == (bytes_read, 0)


def test_where_they_do_not_add_up_the_hottest_are_held_once_and_a_loan_costs_the_coldest(make_rig):
    rig = make_rig(on_card=4, in_ram=5, types=TYPES[1:2])
    assert [np.flatnonzero(held).tolist() for held in rig.check()] == [[0, 1, 2, 3], [4, 5, 6, 7, 8]]

    rig.resize(2)
    assert [np.flatnonzero(held).tolist() for held in rig.check()] == [[0, 1], [2, 3, 4, 5, 6]]

    rig.resize(4)
    for _ in range(2):  # the second's mailbox finds the places of 2 and 3 spare
        rig.runner(
            0,
            *(
                tensor.to(rig.device)
                for tensor in (torch.ones(1, 32).bfloat16(), torch.tensor([[2, 3]]).int(), torch.ones(1, 2))
            ),
        )
    assert [np.flatnonzero(held).tolist() for held in rig.check()] == [[0, 1, 2, 3], [4, 5, 6, 7, 8]]
    assert rig.store.layout.found_on_disk == 0


def test_shedding_drops_the_coldest_and_returns_the_memory(make_rig):
    rig = make_rig(on_card=0, in_ram=9, types=TYPES[1:2])
    rig.store.locate(0, np.array([7, 8]))
    before = rig.host.num_bytes

    assert rig.tiers.shed() + rig.tiers.shed() == 6 * SLOT_BYTES == before - rig.host.num_bytes
    assert (rig.store.addresses[:, 1] == rig.store.zeros_address).all()
    assert np.flatnonzero(rig.check()[1]).tolist() == [0, 7, 8]

    assert [rig.tiers.regain(most * SLOT_BYTES) // SLOT_BYTES for most in (2, 3, 9, 9)] == [0, 3, 3, 0]
    rig.store.warm(np.arange(EXPERTS))
    assert rig.check()[1].sum() == 9 and rig.host.num_bytes == before


def test_ram_does_not_believe_in_a_write_back_that_the_card_gave_up_on(make_rig, monkeypatch):
    rig, flags = make_rig(on_card=2, in_ram=4, types=TYPES[1:2]), mailbox.Flag
    await_ram = mailbox.await_ram

    def answer_too_late(box, *args):
        rig.tiers.wait_until_idle()
        box.flags[flags.LOCATED] = 0
        with running_clock():
            await_ram(box, *args)

    monkeypatch.setattr(mailbox, "PATIENCE_SECONDS", 0.002)
    with mock.patch.object(mailbox, "await_ram", answer_too_late):
        rig.step(1, seed=1)
    rig.tiers.wait_until_idle()

    assert rig.lane.late_part and rig.store.layout.bytes_written_back > 0
    rig.lane.resume()
    rig.check()


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 9))])
def test_no_mix_of_steps_loans_and_shedding_loses_or_mixes_up_an_expert(seed, make_rig, monkeypatch):
    rng = random.Random(seed)
    rig = make_rig(rng.choice([3, 6]), rng.choice([4, 7]), share=rng.choice([0, 0.5]))

    def give_up():
        with monkeypatch.context() as patch, running_clock(), stalled(rig.lane):
            patch.setattr(mailbox, "wait_on_host", lambda *args: None)
            patch.setattr(mailbox, "PATIENCE_SECONDS", 0.002)
            rig.step(1, rng.randrange(999))
            rig.runner._driver.synchronize()
        rig.lane.resume()

    actions = [lambda size=size: rig.step(size, rng.randrange(999)) for size in (1, 1, 2, 2, 4, 4, 7, 7, 12)]
    actions += [lambda: rig.resize(rng.randrange(rig.on_card + 1))] * 3 + [lambda: rig.resize(rig.on_card)] * 3
    actions += [rig.tiers.shed, lambda: rig.tiers.regain(1 << 30)] * 3 + [give_up]
    for action in rng.sample(actions, len(actions)):
        action()
        rig.check()

    rig.step(2, seed, computes=True)
    rig.lane.check()
    assert rig.store.layout.bytes_written_back > 0
