import mmap
import socket

import psutil
import pytest

from benchmarks.reliability.soak import Usage, find_server, ram_bytes, report
from strata_placement.sizes import MIB


@pytest.mark.parametrize(
    ("vram", "ram", "failures", "faults", "passes"),
    [
        ([0, 0, 0, 0, 0], [0, 20, 20, 20, 500], [], 0, True),
        ([0, 0, 0, 0, 0], [0, 40, 80, 120, 160], [], 0, False),
        ([0, 100], [0, 0], [], 0, False),
        ([0, 0], [0, 0], ["a wrong token"], 0, False),
        ([0, 0], [0, 0], [], 1, False),
    ],
)
def test_a_leak_or_a_failure_fails_and_a_passing_peak_does_not(vram, ram, failures, faults, passes):
    usages = [Usage((900 + card) * MIB, (5000 + host) * MIB) for card, host in zip(vram, ram, strict=True)]
    assert report(usages, failures, faults) == passes


def test_ram_counts_shared_memory_and_no_mapped_file(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = find_server(f"http://127.0.0.1:{listener.getsockname()[1]}")
    assert process == psutil.Process()
    (tmp_path / "weights").write_bytes(bytes(48 * MIB))
    before = ram_bytes(process)

    with (tmp_path / "weights").open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        shared = mmap.mmap(-1, 48 * MIB)
        shared.write(mapped)
        assert 40 * MIB < ram_bytes(process) - before < 72 * MIB
