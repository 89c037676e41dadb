"""Huge pages for memory that is about to be pinned, for as long as they come quickly.

Where RAM is nearly full, Linux moves other pages about for each huge one, and often in vain. That can take minutes.
"""

import ctypes
import mmap
import time

from strata_placement.sizes import MIB

HUGE_PAGE = 2 * MIB
_SECONDS_A_PAGE = 0.002  # with free RAM, one is taken and pinned in 0.3 ms
_GRACE_SECONDS = 0.05


def take_huge_pages(memory: mmap.mmap) -> None:
    """Those that are taken stay huge when the rest is left to small pages."""
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    deadline = time.thread_time() + _GRACE_SECONDS  # the kernel's search runs on this thread
    for offset in range(0, len(memory), HUGE_PAGE):
        ctypes.memset(address + offset, 0, 1)
        deadline += _SECONDS_A_PAGE
        if time.thread_time() > deadline:
            memory.madvise(mmap.MADV_NOHUGEPAGE)
            return
