import time

import numpy as np
import psutil
import pytest
import torch

from strata_kernels.cpu_team import CpuTeam
from strata_vllm.experts.store import ExpertStore
from strata_vllm.memory.host import HostMemory
from tests.support.blocks import every_type, relative_error
from tests.support.experts import expected_output, random_layer, random_step


def run(layer, step, num_threads=2):
    store = ExpertStore([layer], HostMemory(None))
    return CpuTeam([layer.shape], layer.num_experts, num_threads).run(0, store.addresses[0, 0], *step)


@every_type
def test_experts_match_ggmls_weights_within_8_bit_activations(qtype):
    size = max(qtype.block_weights, 40 if qtype.is_float else 32)
    layer = random_layer(HostMemory(None), 3, (qtype.name,) * 3, hidden=size, width=size)
    x, ids, weights = random_step(layer, 5, 2)
    ids[3] = -1

    out = run(layer, (x, ids, weights))

    assert relative_error(out, expected_output(layer, x, ids, weights)) < 2.5e-2
    assert not out[3].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_mixed_types_give_the_same_bits_on_any_number_of_threads(dtype):
    layer = random_layer(HostMemory(None), 6, ("Q4_K", "Q5_1", "Q2_0"), hidden=256, width=192)
    x, ids, weights = random_step(layer, 9, 3)
    step = x.to(dtype), ids, weights

    assert relative_error(run(layer, step), expected_output(layer, *step)) < 2.5e-2
    assert torch.equal(run(layer, step, 1), run(layer, step, 5))


def test_a_mapped_file_that_is_cut_short_is_an_error_and_no_bus_error(tmp_path):
    layer, path = random_layer(HostMemory(None), 1, hidden=256, width=256), tmp_path / "weights"
    path.write_bytes(bytes(layer.shape.matrix_bytes[0]))
    mapped = HostMemory(None).map_file(path, 0, layer.shape.matrix_bytes[0])
    team, addresses = CpuTeam([layer.shape], 1, 2), np.full((3, 1), mapped.device_address)
    assert not team.run(0, addresses, *random_step(layer, 1, 1)).any()

    path.write_bytes(b"")

    with pytest.raises(OSError, match="Bad address"):
        team.run(0, addresses, *random_step(layer, 1, 1))


def test_idle_threads_sleep():
    before = {thread.id for thread in psutil.Process().threads()}
    team = CpuTeam([random_layer(HostMemory(None), 1).shape], 1, 3)
    ours = [psutil.Process(thread.id) for thread in psutil.Process().threads() if thread.id not in before]
    deadline = time.monotonic() + 30
    while any(thread.status() != psutil.STATUS_SLEEPING for thread in ours):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert len(ours) == team.num_threads - 1
