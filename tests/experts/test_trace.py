import pytest
import torch

from strata_vllm.device.host_memory import HostMemory
from strata_vllm.errors import StrataError
from strata_vllm.experts.trace import TraceWriter, read_trace


def test_steps_come_back_in_order_without_one_that_was_cut_short(tmp_path):
    path = tmp_path / "routing.trace"
    ids = torch.randint(512, (6, 3, 2), generator=torch.Generator().manual_seed(0))
    writer = TraceWriter(path, HostMemory(None), (3, 512), top_k=2, max_tokens=4)
    for step in ids.split([4, 1, 1]):
        for layer in range(3):
            writer.record(layer, step[:, layer])
        writer.write_step(len(step))

    whole, num_experts = read_trace(path)
    path.write_bytes(path.read_bytes()[:-1])

    assert (whole.tolist(), num_experts) == (ids.tolist(), 512)
    assert read_trace(path)[0].tolist() == ids[:5].tolist()
    assert path.stat().st_mode & 0o777 == 0o600


def test_another_file_is_refused(tmp_path):
    (tmp_path / "other").write_bytes(b"STRP" + bytes(40))
    with pytest.raises(StrataError, match="not a routing trace"):
        read_trace(tmp_path / "other")
