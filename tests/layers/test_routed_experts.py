from types import SimpleNamespace

import pytest
import torch

from strata_kernels.host.cpu_team import CpuTeam
from strata_vllm.device.host_memory import HostMemory
from strata_vllm.experts.cpu_runner import CpuExperts
from strata_vllm.experts.host import HostExperts
from strata_vllm.experts.store import ExpertStore
from strata_vllm.launch.finding.draft import with_draft
from strata_vllm.launch.finding.locate import open_checkpoint
from strata_vllm.layers.routed_experts import TieredExpertsMethod
from strata_vllm.layers.weights import ModelWeights
from tests.gguf.editing import editable
from tests.support.experts import expected_output, random_step
from tests.support.tiny_models import tiny_drafted


@pytest.mark.parametrize("num_experts", [16, 8, 6])
def test_a_pruned_models_draft_computes_each_routed_expert_once(num_experts, tmp_path):
    model = editable("qwen35moe").prune(num_experts).write(tmp_path / "m.gguf")
    checkpoint = with_draft(open_checkpoint(str(model)), str(tiny_drafted("qwen35moe").gguf))
    host, source = HostMemory(None), checkpoint.draft.gguf.experts
    weights = ModelWeights(checkpoint, host, torch.device("cpu"), ram_budget=None)
    TieredExpertsMethod(SimpleNamespace(), weights).load(checkpoint.gguf.experts[0])
    method = TieredExpertsMethod(SimpleNamespace(), weights)
    method.load(source)
    team = CpuTeam([layer.shape for layer in weights.expert_layers], num_experts, 1)
    weights.run_experts = CpuExperts(ExpertStore(weights.expert_layers, host), team, [])
    whole = HostExperts.in_gguf(source)
    whole.hold_gguf(source, host)
    x, ids, shares = random_step(whole, num_tokens=40, top_k=2)
    ids[0] = -1  # padding
    assert len(ids.unique()) == 17

    ours, expected = method.apply(None, x, shares, ids), expected_output(whole, x, ids, shares)

    assert (ours - expected).abs().max() < 0.02 * expected.abs().max()
    assert weights.num_trunk_layers == 1
