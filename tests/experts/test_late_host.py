"""A host that answers late: the card gives up and is set going again, or the host waits in its place."""

import itertools

import pytest
import torch

from strata_kernels.host import mailbox
from strata_kernels.host.cpu_team import CpuTeam
from strata_placement.deal import deal_by_share
from strata_vllm.device.host_memory import HostMemory
from strata_vllm.engine import patience
from strata_vllm.experts.budgeted_store import BudgetedStore
from strata_vllm.experts.cache import ExpertCache
from strata_vllm.experts.gpu_runner import GpuExperts
from strata_vllm.experts.lanes.host import HostLane, WaitRanOut
from strata_vllm.experts.pools import PAGE_BYTES
from strata_vllm.experts.store import ExpertStore
from tests.support.blocks import relative_error
from tests.support.experts import expected_output, on_disk, random_layer, random_step
from tests.support.host_driver import driver_for
from tests.support.integrity import check_integrity
from tests.support.stalled_lane import running_clock, stall_while, stalled

EXPERTS, TOP_K, TOKENS = 10, 2, 2


class Rig:
    """Two layers. On a GPU a step is a graph. Elsewhere it only does without the host's waiting, as a graph would."""

    def __init__(self, device, share, file, monkeypatch):
        self.driver, self.device, self._monkeypatch = driver_for(device), device, monkeypatch
        host = HostMemory(self.driver)
        self.layers = [random_layer(host, EXPERTS, seed=seed) for seed in range(2)]
        store = BudgetedStore(on_disk(self.layers, file), host, 300_000) if file else ExpertStore(self.layers, host)
        self.cache = ExpertCache(self.driver, store, 6 * self.layers[0].shape.num_bytes + 1)
        self.cache.grow_to(8 * PAGE_BYTES)
        team = CpuTeam([layer.shape for layer in self.layers], EXPERTS, 1) if share else None
        self.lane = HostLane(store, team, host, torch.bfloat16, 8, TOP_K)
        for index in range(2):
            self.cache.set_deal(index, deal_by_share(share, EXPERTS))
        self.runner = GpuExperts(self.driver, self.cache, TOP_K, 4, self.lane)
        self._inputs = [[tensor.to(device) for tensor in random_step(layer, TOKENS, TOP_K)] for layer in self.layers]
        self._graph = None
        if device.type == "cuda":
            self._launch()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                self._outs = self._launch()
            self._graph = graph
            self.runner.stopwatches.zero_()

    def step(self, seed, in_graph=True):
        """The worst error."""
        steps = [random_step(layer, TOKENS, TOP_K, seed=10 * seed + i) for i, layer in enumerate(self.layers)]
        for target, source in zip(itertools.chain(*self._inputs), itertools.chain(*steps), strict=True):
            target.copy_(source)
        if in_graph and self._graph:
            self._graph.replay()
            outs = self._outs
        else:
            with self._monkeypatch.context() as patch:
                if in_graph:
                    patch.setattr(mailbox, "wait_on_host", lambda *args: None)
                outs = self._launch()
        assert all(out.isfinite().all() for out in outs)
        return max(map(relative_error, outs, map(expected_output, self.layers, *zip(*steps, strict=True))))

    def _launch(self):
        return [self.runner(index, *step) for index, step in enumerate(self._inputs)]


@pytest.mark.parametrize(
    ("share", "from_disk", "part"),
    [
        pytest.param(1, False, "the CPU lane", marks=pytest.mark.slow),
        pytest.param(0, True, "the disk", marks=pytest.mark.slow),
        (0.5, True, "the disk"),
    ],
)
def test_after_the_card_gives_up_no_wrong_expert_stays_cached(share, from_disk, part, device, tmp_path, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(mailbox, "PATIENCE_SECONDS", 0.01)
    rig = Rig(device, share, from_disk and tmp_path / "experts", monkeypatch)

    with running_clock(), stalled(rig.lane):
        assert min(rig.step(seed=1), rig.step(seed=2)) > 0.05
        with pytest.raises(WaitRanOut, match=part):
            rig.lane.check()
    rig.lane.resume()

    check_integrity(rig.cache, rig.cache.store)
    assert rig.step(seed=2) < 1e-2
    rig.lane.check()
    if device.type == "cuda":
        assert 1e9 < rig.runner.stopwatches[:, 1].max() < 2e9  # by the card's own clock, in both steps together


@pytest.mark.parametrize(("share", "from_disk"), [(1, False), pytest.param(0, True, marks=pytest.mark.slow)])
def test_a_patient_host_waits_in_the_cards_place(share, from_disk, device, tmp_path, monkeypatch):
    rig = Rig(device, share, from_disk and tmp_path / "experts", monkeypatch)
    monkeypatch.setattr(mailbox, "PATIENCE_SECONDS", 0)  # a kernel that has to wait at all gives up
    rig.runner.is_patient, flags = not from_disk, rig.lane.box.flags.numpy()
    posted, polls = flags[mailbox.Flag.POSTED], itertools.count()

    stall_while(rig.lane, lambda: flags[mailbox.Flag.POSTED] == posted or next(polls) < 30)

    with running_clock():
        assert rig.step(seed=1, in_graph=False) < 1e-2
    rig.lane.check()


def test_patience_doubles_while_the_host_stays_slow_and_starts_over_after_a_calm():
    def decode(num_steps):
        for _ in range(num_steps):
            state.count_decode_step()

    state, lengths = patience.Patience(), []
    assert not state.lasts
    for calm in (1, 1, patience.MOST_STEPS, 1):
        state.begin()
        lengths.append(state.num_steps)
        decode(state.num_steps - 1)
        assert state.lasts
        decode(1 + calm)
        assert not state.lasts
    assert lengths == [256, 512, 1024, 256]
