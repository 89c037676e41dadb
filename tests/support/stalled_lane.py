"""Stops the lane's thread where it is, as a busy CPU or a slow disk would."""

import ctypes
import gc
import os
import signal
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import triton.language as tl

from strata_kernels.host import mailbox
from strata_kernels.quants.bits import INTERPRETED

_libc = ctypes.CDLL(None)
_STOP, _GO = signal.SIGRTMIN + 1, signal.SIGRTMIN + 2


def running_clock():
    """So that waits in interpreted kernels run out. Their clock otherwise stands still."""
    clock = (lambda: tl.full((), time.monotonic_ns(), tl.int64)) if INTERPRETED else mailbox.now
    return mock.patch.object(mailbox, "now", clock)


@contextmanager
def stalled(lane):
    _libc.signal(_STOP, _libc.pause)
    _libc.signal(_GO, _libc.getpid)
    tasks = [task for task in Path("/proc/self/task").iterdir() if _read(task / "comm") == "strata-mailbox\n"]
    gc.disable()  # collecting an earlier test's lane would wait for its stalled thread
    lane.wake()
    time.sleep(0.02)  # it holds a lock while it wakes
    for task in tasks:
        _signal_until(task, _STOP, is_stopped=True)
    try:
        yield
    finally:
        for task in tasks:
            _signal_until(task, _GO, is_stopped=False)
        gc.enable()


def stall_while(lane, condition):
    """Returns once it is stalled."""

    def hold():
        with stalled(lane):
            has_begun.set()
            while condition():
                time.sleep(0.01)

    has_begun = threading.Event()
    threading.Thread(target=hold, daemon=True).start()
    has_begun.wait()


def _signal_until(task, number, is_stopped):
    _libc.tgkill(os.getpid(), int(task.name), number)
    while (status := _read(task / "status")) and _is_in_handler(status) != is_stopped:
        time.sleep(0.001)
        if not is_stopped:  # the first may have come before `pause`
            _libc.tgkill(os.getpid(), int(task.name), number)


def _is_in_handler(status):
    return bool(int(status.split("SigBlk:")[1].split()[0], 16) >> (_STOP - 1) & 1)


def _read(path):
    try:
        return path.read_text()
    except OSError:  # the thread has ended
        return ""
