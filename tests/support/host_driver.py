"""Strata's CUDA driver calls played by the operating system, so that the tiers run in Triton's interpreter.

Pages are real mappings: touching one that has no memory ends the process, as it would on a card.
"""

import contextlib
import ctypes
import mmap
import os
import weakref

import torch

from strata_vllm.device.driver import Driver, PinningRefused

_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_FIXED, _NOWHERE = 0x10, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS


def _give_back(ranges, pages):
    for address, num_bytes in ranges:
        _libc.munmap(address, num_bytes)
    for page in pages:
        os.close(page)


class HostDriver:
    """A card's memory goes with its process. This one's goes with the driver, since one process runs many tests."""

    device = torch.device("cpu")

    def __init__(self, capacity=1 << 40, granule=1 << 21):
        self.capacity, self.granule = capacity, granule
        self.pages, self._ranges = {}, []
        self.torch_limit = None
        weakref.finalize(self, _give_back, self._ranges, self.pages).atexit = False

    @property
    def used_bytes(self):
        return sum(self.pages.values())

    def current(self):
        return contextlib.nullcontext()

    def reserve(self, num_bytes):
        address = _libc.mmap(None, num_bytes, 0, _NOWHERE, -1, 0)
        self._ranges.append((address, num_bytes))
        return address

    def tensor_at(self, address, num_bytes):
        memory = (ctypes.c_uint8 * num_bytes).from_address(address)
        memory.driver = self  # the tensor keeps both alive
        return torch.frombuffer(memory, dtype=torch.uint8)

    def create_page(self, num_bytes):
        if self.used_bytes + num_bytes > self.capacity:
            raise torch.OutOfMemoryError("the card is full")
        page = os.memfd_create("page")
        os.ftruncate(page, num_bytes)
        self.pages[page] = num_bytes
        return page

    def release_page(self, page):
        del self.pages[page]
        os.close(page)

    def map(self, address, num_bytes, page):
        assert _libc.mmap(address, num_bytes, 3, mmap.MAP_SHARED | _FIXED, page, 0) == address

    def unmap(self, address, num_bytes):
        assert _libc.mmap(address, num_bytes, 0, _NOWHERE | _FIXED, -1, 0) == address

    def pin(self, address, num_bytes, read_only):
        return address

    def unpin(self, address):
        """Nothing was locked."""

    def upload(self, copies):
        for copy in copies.tolist():
            ctypes.memmove(*copy)

    download = move = upload

    def limit_torch(self, num_bytes):
        self.torch_limit = num_bytes

    def torch_bytes(self):
        return 0

    peak_torch_bytes = peak_tensor_bytes = torch_bytes

    def synchronize(self):
        """The interpreter has finished by the time that a launch returns."""

    enter_thread = release_torch_cache = synchronize


def driver_for(device):
    return HostDriver() if device.type == "cpu" else Driver(device)


def limit_pinning(driver, limit):
    """Make it pin only so much, like the driver under WSL2. `driver.pinned` then has the sizes by address."""
    pin, unpin, driver.pinned = driver.pin, driver.unpin, {}

    def pin_within(address, num_bytes, read_only):
        if sum(driver.pinned.values()) + num_bytes > limit:
            raise PinningRefused("out of memory")
        mapped, driver.pinned[address] = pin(address, num_bytes, read_only), num_bytes
        return mapped

    def release(address):
        del driver.pinned[address]
        unpin(address)

    driver.pin, driver.unpin = pin_within, release
    return driver


class PretendCard:
    """As on WSL2, it has no figure for a process."""

    index, name = 3, "Pretend"
    others_bytes = 0

    def __init__(self, driver):
        self._driver = driver

    def __str__(self):
        return f"GPU {self.index} ({self.name})"

    @property
    def label(self):
        return str(self.index)

    uuid = label

    def free_bytes(self):
        return max(0, self._driver.capacity - self._driver.used_bytes - self._driver.torch_bytes() - self.others_bytes)

    def process_bytes(self, pid):
        return None
