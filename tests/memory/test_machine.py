from types import SimpleNamespace

import pytest

from strata_vllm.device import machine

VERSION_2 = {
    "own": "0::/outer/inner\n",
    "outer/inner/memory.max": "max\n",
    "outer/inner/cpu.max": "max 100000\n",
    "outer/memory.max": "1000\n",
    "outer/memory.current": "700\n",
    "outer/memory.stat": "anon 600\nactive_file 30\ninactive_file 70\n",
    "outer/cpu.max": "350000 100000\n",
}
VERSION_1 = {
    "own": "4:memory:/box\n3:cpu,cpuacct:/box\n",
    "memory/box/memory.limit_in_bytes": "1000\n",
    "memory/box/memory.usage_in_bytes": "700\n",
    "memory/box/memory.stat": "total_active_file 30\ntotal_inactive_file 70\n",
    "cpu,cpuacct/box/cpu.cfs_quota_us": "350000\n",
    "cpu,cpuacct/box/cpu.cfs_period_us": "100000\n",
}


@pytest.mark.parametrize(
    ("files", "ram", "threads"), [(VERSION_2, 400, 3), (VERSION_1, 400, 3), ({"own": "0::/\n"}, 5000, 8)]
)
def test_the_tightest_limit_counts(files, ram, threads, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=5000))
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(8))

    assert (machine.available_ram(), machine.allowed_threads()) == (ram, threads)
