"""Notices a model file's bytes changing under the running server, before an answer computed from them goes out.

A write and `touch` both give a file a new time. The kernel's inotify events tell them apart, with no byte read.
"""

import ctypes
import os
import select
import struct
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from strata_vllm.errors import StrataError
from strata_vllm.formats.held_files import HeldPath, Stamp, stamp_of

_MODIFY, _ATTRIB, _CLOSE_WRITE, _OVERFLOW = 0x2, 0x4, 0x8, 0x4000
_EVENT = struct.Struct("iIII")  # watch, mask, cookie, and the length of a name, which a file's events lack
_EVENT_DELAY_MS = 200  # a file has its new time just before the event is queued


@dataclass
class _Watched:
    file: HeldPath
    stamp: Stamp  # the latest at which the bytes were known to be the same
    watch: int  # -1 where inotify is not to be had: any new time then counts as a write
    last_event: int = 0
    is_changed: bool = False

    def follow(self, events: list[int]) -> None:
        """`touch` opens the file, sets its time and closes it. A writer through a mapping only opens and closes."""
        stamp, is_touched = stamp_of(self.file), _ATTRIB in events
        for event in events:
            has_mapped_write = event == _CLOSE_WRITE and self.last_event != _ATTRIB and stamp != self.stamp
            self.is_changed |= event in (_MODIFY, _OVERFLOW) or has_mapped_write
            self.last_event = event
        self.is_changed |= stamp[0] != self.stamp[0] or (stamp != self.stamp and not is_touched)
        self.stamp = stamp


class FileWatch:
    """Make it before the weights are read. Renaming a file, deleting it or moving another over it does no harm."""

    def __init__(self, files: Iterable[HeldPath]) -> None:
        libc = ctypes.CDLL(None)
        self._queue = libc.inotify_init1(os.O_CLOEXEC)
        self._poll, self._lock = select.poll(), threading.Lock()
        if self._queue >= 0:
            self._poll.register(self._queue, select.POLLIN)
            weakref.finalize(self, os.close, self._queue).atexit = False
        mask = _MODIFY | _ATTRIB | _CLOSE_WRITE
        self._watched = [
            _Watched(file, file.stamp, libc.inotify_add_watch(self._queue, os.fsencode(file), mask)) for file in files
        ]
        self.check()

    def check(self) -> None:
        with self._lock:
            if any(stamp_of(each.file) != each.stamp for each in self._watched):
                self._follow_events(_EVENT_DELAY_MS)
            elif self._poll.poll(0):
                self._follow_events(0)
        for each in self._watched:
            if each.is_changed:
                raise StrataError(
                    f"{each.file} changed while it was in use. Start again once nothing is writing to it."
                )

    def stop(self) -> None:
        """After a last check, for files that have been copied whole."""
        self.check()
        self._watched = []

    def _follow_events(self, delay_ms: int) -> None:
        events: dict[int, list[int]] = defaultdict(list)
        self._poll.poll(delay_ms)
        for watch, mask in self._read_events():
            events[watch].append(mask)
        for each in self._watched:
            each.follow(events[each.watch] + events[-1])  # a full queue's event has no watch

    def _read_events(self) -> Iterator[tuple[int, int]]:
        while self._poll.poll(0):
            for watch, mask, _, _ in _EVENT.iter_unpack(os.read(self._queue, 256 * _EVENT.size)):
                yield watch, mask
