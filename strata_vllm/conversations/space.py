"""The folder that all models and servers share: its lock, its size, and what is evicted."""

import fcntl
import math
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from strata_placement.sizes import MIB, format_size
from strata_vllm.conversations.entries import PARTIAL, end_of, names_in
from strata_vllm.system.private_files import make_private, open_private

LOCK_SECONDS = 120.0
PAGE_BYTES = 4096
SPAN_BYTES = 4 * PAGE_BYTES  # a span's folder, and its share of the model's folder and description
LEFT_FREE = 512 * MIB  # of the disk for other files, or a twentieth of a small one
_CLAIM = "limit-"


@dataclass(frozen=True)
class Held:
    """A span on disk."""

    path: Path
    used_at: int  # in ns: its folder's modification time
    num_bytes: int


def on_disk(num_bytes: int) -> int:
    return num_bytes + -num_bytes % PAGE_BYTES


class Space:
    """The files are the only record, so nothing that a crash or a user does to them can put the accounts wrong."""

    def __init__(self, folder: Path, limit: int = 0) -> None:
        self.folder, self._limit = folder, limit
        self.num_bytes = self.num_evicted = 0
        self.locked_out_at: float | None = None  # since when every try for the lock has failed
        self._held: dict[Path, Held] = {}
        self._claim: BinaryIO | None = None

    @contextmanager
    def locked(self, check: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Writers and evictions take turns. Readers need no lock. `check` may raise, to end the wait."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        with open_private(self.folder / "lock") as lock:
            while not _try_to_lock(lock):
                self.locked_out_at = self.locked_out_at or time.monotonic()
                check()
                if time.monotonic() > self.locked_out_at + LOCK_SECONDS:
                    raise TimeoutError(f"another process has held {lock.name} for {LOCK_SECONDS:.0f} s")
                time.sleep(0.02)
            self.locked_out_at = None
            try:
                make_private(self.folder)
                (self.folder / PARTIAL).unlink(missing_ok=True)
                yield
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # closing is not enough if a forked child has the file too

    def spans(self) -> list[Held]:
        """Of every model, least recently used first."""
        before, self._held = self._held, {}
        for model in names_in(self.folder):
            for name in filter(end_of, names_in(self.folder / model)):
                path = self.folder / model / name
                with suppress(FileNotFoundError, NotADirectoryError):
                    used_at, known = path.stat().st_mtime_ns, before.get(path)
                    self._held[path] = known if known and known.used_at == used_at else _measure(path, used_at)
        self.num_bytes = sum(held.num_bytes for held in self._held.values())
        return sorted(self._held.values(), key=lambda held: held.used_at)

    def make_room(self, num_bytes: int, kept: Collection[Path] = ()) -> None:
        """Call with the lock held. Raises OSError if the `kept` spans leave too little. Others then go only as far as
        the limit and the disk need it anyway."""
        spans = self.spans()
        limit, on_this_disk = self._shared_limit(), self.num_bytes + _spare_bytes(self.folder)
        needed, room = num_bytes + sum(held.num_bytes for held in spans if held.path in kept), min(limit, on_this_disk)
        if needed > room:
            self._evict(spans, room, kept if needed - num_bytes <= room else ())
            bound = "--strata-disk-cache is" if limit == room else "the disk is full but for"
            raise OSError(f"it needs {format_size(needed)}, and {bound} {format_size(max(0, room))}")
        self._evict(spans, room - num_bytes, kept)
        self.num_bytes += num_bytes

    def give_back(self, num_bytes: int, kept: Collection[Path]) -> None:
        """Call with the lock held. It is for a disk that refuses more although it shows room, as under a quota."""
        spans = self.spans()
        self._evict(spans, self.num_bytes - num_bytes, kept)

    def remove(self, span: Path) -> None:
        """Call with the lock held. A model's folder goes with its last span."""
        with suppress(FileNotFoundError):
            shutil.rmtree(span)
            with os.scandir(span.parent) as others:
                is_last = not any(end_of(other.name) for other in others)
            if is_last:
                shutil.rmtree(span.parent)

    def _evict(self, spans: list[Held], most_bytes: float, kept: Collection[Path]) -> None:
        for held in spans:
            if self.num_bytes <= most_bytes:
                break
            if held.path not in kept:
                self.remove(held.path)
                self.num_bytes -= held.num_bytes
                self.num_evicted += 1

    def _shared_limit(self) -> int:
        """The largest of the running servers', so that one with a small limit does not empty the others' cache."""
        own = self.folder / f"{_CLAIM}{self._limit}"
        if self._claim is None or os.fstat(self._claim.fileno()).st_nlink == 0:
            with suppress(OSError):  # a full disk may refuse even an empty file, and eviction must still go on
                self._claim = open_private(own)
                fcntl.flock(self._claim, fcntl.LOCK_SH | fcntl.LOCK_NB)
        limits = [self._limit]
        for path in self.folder.glob(f"{_CLAIM}*"):
            if limit := end_of(path.name.removeprefix(_CLAIM)):
                with open_private(path) as claim:
                    if _try_to_lock(claim):
                        path.unlink()
                    else:
                        limits.append(limit)
        return max(limits)


def mark_used(spans: Sequence[Path]) -> None:
    """A conversation's spans, in order. The last is marked oldest, since it is useless without those before it."""
    now = time.time_ns()
    for index, span in enumerate(spans):
        with suppress(OSError):
            os.utime(span, ns=(now, now - 1000 * index))


def _spare_bytes(folder: Path) -> float:
    """Below zero if the disk is too full already."""
    disk = shutil.disk_usage(folder)
    return disk.free - min(LEFT_FREE, disk.total // 20) if disk.total else math.inf  # some file systems give no size


def _measure(span: Path, used_at: int) -> Held:
    with os.scandir(span) as files:
        return Held(span, used_at, SPAN_BYTES + sum(on_disk(file.stat().st_size) for file in files))


def _try_to_lock(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
