"""Rows asked for by the device, and read by the mailbox's thread."""

import pytest
import torch

from strata_kernels.host.cpu_team import CpuTeam
from strata_kernels.host.row_reader import RowReader
from strata_kernels.host.row_requests import RowRequests
from strata_placement.deal import deal_by_share
from strata_vllm.device.host_memory import HostMemory
from strata_vllm.errors import StrataError
from strata_vllm.experts.cache import ExpertCache
from strata_vllm.experts.gpu_runner import GpuExperts
from strata_vllm.experts.lanes.host import HostLane
from strata_vllm.experts.store import ExpertStore
from tests.support.experts import random_layer, random_step
from tests.support.host_driver import driver_for

OFFSET, ROWS, ROW_BYTES, MOST_ROWS = 37, 500, 90, 20000


class Rig:
    def __init__(self, device, path, has_team):
        driver, self.device = driver_for(device), device
        host = HostMemory(driver)
        self.table = torch.randint(256, (ROWS, ROW_BYTES), dtype=torch.uint8, generator=torch.manual_seed(0))
        path.write_bytes(bytes(OFFSET) + self.table.numpy().tobytes())
        self.rows = host.allocate(MOST_ROWS * ROW_BYTES).data.view(-1, ROW_BYTES)
        ids = host.allocate(8 * MOST_ROWS).data.view(torch.int64)
        self.row_requests = RowRequests(RowReader([(path, OFFSET, ROWS)], ROW_BYTES), ids, self.rows)

        layer = random_layer(host, 4, ("F16",) * 3, seed=0)
        store, team = ExpertStore([layer], host), CpuTeam([layer.shape], 4, 3) if has_team else None
        self.lane, cache = (
            HostLane(store, team, host, torch.bfloat16, 4, 2, self.row_requests),
            ExpertCache(driver, store),
        )
        cache.set_deal(0, deal_by_share(has_team, 4))
        self.experts = GpuExperts(driver, cache, 2, 4, self.lane)
        self.step = [tensor.to(device) for tensor in random_step(layer, 1, 2, seed=0)]

    def fetch(self, ids):
        self.experts(0, *self.step)  # a team that has just computed experts reads the rows too
        self.row_requests.post(ids)
        self.row_requests.wait()
        return self.rows[: len(ids)].to(self.device, non_blocking=True, copy=True)


@pytest.mark.parametrize("has_team", [False, True])
def test_rows_are_there_when_the_wait_ends(has_team, device, tmp_path):
    rig = Rig(device, tmp_path / "table", has_team)
    for count in (1, 67, MOST_ROWS):
        ids = torch.randint(ROWS, (count,), generator=torch.manual_seed(count))
        assert torch.equal(rig.fetch(ids.to(device)).cpu(), rig.table[ids])
    rig.lane.check()


@pytest.mark.gpu
def test_a_graph_reads_new_rows_each_time(device, tmp_path):
    rig, graph = Rig(device, tmp_path / "table", has_team=True), torch.cuda.CUDAGraph()
    asked = torch.randint(ROWS, (50, 64), generator=torch.manual_seed(1))
    on_device = asked.to(device)
    ids, seen = on_device[0].clone(), []
    rig.fetch(ids)
    with torch.cuda.graph(graph):
        rows = rig.fetch(ids)

    for each in on_device:
        ids.copy_(each)
        graph.replay()
        seen.append(rows.clone())

    assert torch.equal(torch.stack(seen).cpu(), rig.table[asked])


@pytest.mark.parametrize(("row", "size"), [(ROWS, OFFSET + ROWS * ROW_BYTES + 1000), (ROWS - 1, 100)])
def test_a_row_outside_the_table_or_the_file_is_an_error(row, size, device, tmp_path):
    rig = Rig(device, tmp_path / "table", has_team=False)
    (tmp_path / "table").write_bytes(bytes(size))

    rig.fetch(torch.tensor([row], device=device)).cpu()

    with pytest.raises(StrataError, match=r"n-gram table could not be read from .*table"):
        rig.lane.check()
