"""NVFP4, FP8 and gpt-oss's experts through the card's lanes and tiers, against another reading of their files."""

import pytest
import torch

from strata_kernels.cache.lookup import Counter
from strata_kernels.experts import compute
from strata_kernels.host.cpu_team import CpuTeam
from strata_kernels.matmul.dense import Tiling
from strata_kernels.matmul.tiles import units_per_tile
from strata_placement.deal import deal_by_share
from strata_vllm.device.host_memory import HostMemory
from strata_vllm.experts.budgeted_store import BudgetedStore
from strata_vllm.experts.cache import ExpertCache
from strata_vllm.experts.gpu_runner import GpuExperts
from strata_vllm.experts.host import HostExperts
from strata_vllm.experts.lanes.host import HostLane
from strata_vllm.experts.pools import PAGE_BYTES
from strata_vllm.experts.store import ExpertStore
from strata_vllm.launch.finding.locate import open_checkpoint
from tests.kernels.test_repacked import Layer
from tests.support.blocks import relative_error
from tests.support.experts import random_step
from tests.support.host_driver import driver_for
from tests.support.runners import counts
from tests.support.tiny_gpt_oss import reference_model, tiny_gpt_oss

EXPERTS, TOP_K, LONG_PROMPT = 8, 2, 70


class BiasedLayer:
    def __init__(self, number):
        checkpoint = open_checkpoint(str(tiny_gpt_oss("mxfp4")))
        self.experts = HostExperts.repacked(
            checkpoint.quantized.experts[False, number], checkpoint.spec.activations[number]
        )
        self._reference = reference_model("mxfp4").model.layers[number].mlp.experts

    @torch.no_grad()
    def by_pair(self, x, ids):
        return self._reference(
            x.float().repeat_interleave(TOP_K, 0), ids.view(-1, 1).long(), torch.ones(ids.numel(), 1)
        )


@pytest.mark.slow
@pytest.mark.parametrize(("share", "is_ram_short"), [(0, False), (0.5, True)])
@pytest.mark.parametrize("has_biases", [False, True])
def test_every_lane_gives_the_quantizers_result(has_biases, share, is_ram_short, device, tmp_path, monkeypatch):
    if device.type == "cpu":  # the interpreter pays by the program
        monkeypatch.setattr(compute, "matvec_tiling", lambda *matrix: Tiling(256, units_per_tile(*matrix, 2), 4))
        monkeypatch.setattr(compute.ExpertPass, "run_window", compute.ExpertPass.run_pairs)
    driver = driver_for(device)
    if has_biases:
        layers = [BiasedLayer(0), BiasedLayer(1)]
    else:
        layers = [Layer(tmp_path / form, form, EXPERTS, 64, 64) for form in ("modelopt-nvfp4", "block-fp8")]
    host, held = HostMemory(driver), [layer.experts for layer in layers]
    for experts in () if is_ram_short else held:
        experts.hold(host)
    store = BudgetedStore(held, host, 700_000 if has_biases else 450_000) if is_ram_short else ExpertStore(held, host)
    cache = ExpertCache(driver, store, 2 * sum(experts.shape.num_bytes for experts in held) + 1)
    cache.grow_to(8 * PAGE_BYTES)
    team = CpuTeam([experts.shape for experts in held], EXPERTS, 2) if share else None
    for index in range(len(held)):
        cache.set_deal(index, deal_by_share(share, EXPERTS))
    runner = GpuExperts(
        driver, cache, TOP_K, 4, HostLane(store, team, host, torch.bfloat16, 80, TOP_K) if share else None
    )

    for seed, num_tokens in enumerate([1, 3, 1, 2, 7, LONG_PROMPT, 1]):
        for index, layer in enumerate(layers):
            x, ids, weights = step = random_step(layer.experts, num_tokens, TOP_K, seed=10 * seed + index)
            out = runner(index, *(tensor.to(device) for tensor in step))
            expected = (layer.by_pair(x, ids).view(num_tokens, TOP_K, -1) * weights[..., None]).sum(1)
            assert relative_error(out, expected) < 2.5e-2

    seen = counts(runner)
    assert all(seen[counter] for counter in (Counter.HITS, Counter.FETCHED, Counter.STREAMED, Counter.EVICTIONS))
    assert bool(seen[Counter.ON_CPU]) == bool(share)
    assert not is_ram_short or (0 < store.num_resident < 2 * EXPERTS and store.layout.bytes_written_back)
