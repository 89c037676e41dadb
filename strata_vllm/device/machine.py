"""The RAM and the cores that this process may use, within its container's limits."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from strata_placement import problem

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def available_ram() -> int:
    """What can be taken with no swapping. The page cache counts, since the kernel drops it first."""
    available = psutil.virtual_memory().available
    for folder in _cgroups("memory"):
        for limit, usage, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.high", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            with suppress(OSError, ValueError):  # the other version of cgroups, or "max"
                left = int((folder / limit).read_text()) - int((folder / usage).read_text())
                stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                cached = int(stat[f"{prefix}active_file"]) + int(stat[f"{prefix}inactive_file"])
                available = min(available, left + cached)
    return available


def spare_ram() -> int:
    return problem.spare_ram(available_ram())


def allowed_threads() -> int:
    allowed = len(os.sched_getaffinity(0))
    for folder in _cgroups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    allowed = min(allowed, max(1, quota // period))
    return allowed


def is_in_ram(paths: Iterable[Path]) -> bool:
    """Whether all these files are on tmpfs, where mapping them costs nothing more."""
    partitions = psutil.disk_partitions(all=True)
    devices = set()
    for partition in partitions:
        with suppress(OSError):
            if partition.fstype == "tmpfs":
                devices.add(os.stat(partition.mountpoint).st_dev)
    return all(path.stat().st_dev in devices for path in paths)


def _cgroups(controller: str) -> Iterator[Path]:
    """Our own group and all above it, since each one's limit applies."""
    for line in _OWN_CGROUPS.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (_CGROUPS / controllers / folder for folder in (group, *group.parents))
