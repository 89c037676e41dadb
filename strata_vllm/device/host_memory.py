"""Weights in RAM, held once and pinned for the GPU to read."""

import mmap
import os
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from vllm.logger import init_logger

from strata_placement.sizes import MIB, format_size
from strata_vllm.device.driver import Driver, PinningRefused
from strata_vllm.device.huge_pages import take_huge_pages
from strata_vllm.errors import StrataError

logger = init_logger(f"vllm.{__name__}")

LEAST_MARGIN = 32 * MIB  # for the small buffers that torch pins while the server runs
_NUM_PIECES = 16


class RamRefused(StrataError):
    """The driver will pin no more."""


@dataclass(frozen=True)
class HostBytes:
    data: torch.Tensor  # uint8
    device_address: int  # where kernels read it


class HostMemory:
    """With no driver there is no GPU, and nothing is pinned."""

    def __init__(self, driver: Driver | None) -> None:
        self._driver = driver
        self._pins_files = True
        self.num_bytes = self.pinned_file_bytes = 0
        self.was_refused = False
        self._margin: list[mmap.mmap] = []
        self._spares_margin = False

    def keep_margin(self, num_bytes: int) -> None:
        """Keep this much from the weights. No call reports the driver's limit, so the way to keep it is to pin it."""
        self._margin = self._pin_pieces(num_bytes)

    def release_margin(self) -> None:
        """Once the weights have all that they will get."""
        self._margin = []

    @contextmanager
    def for_weights(self) -> Iterator[None]:
        """They can do without being pinned. Whatever else is refused takes from the margin."""
        self._spares_margin = True
        try:
            yield
        finally:
            self._spares_margin = False

    def pinnable(self, most: int) -> int:
        """How much more the driver would pin now, up to `most`."""
        return min(most, sum(map(len, self._pin_pieces(most)))) if self._driver else most

    def allocate(self, num_bytes: int) -> HostBytes:
        while self._margin and not self._spares_margin:
            with suppress(PinningRefused):
                return self._hold(self._new_memory(num_bytes), 0, read_only=False)
            self._margin.pop()
        try:
            return self._hold(self._new_memory(num_bytes), 0, read_only=False)
        except PinningRefused as error:
            self.was_refused = True
            raise RamRefused(
                f"The driver refused to pin more than {format_size(self.num_bytes)} of RAM ({error}). "
                "Free some RAM, or choose a smaller quant."
            ) from error

    def map_file(self, path: Path, offset: int, num_bytes: int) -> HostBytes:
        """Pin the page cache's own copy, or else read a private one."""
        if self._pins_files and offset % 16 == 0:  # kernels load 16 bytes at a time
            skip = offset % mmap.ALLOCATIONGRANULARITY
            flags = mmap.MAP_SHARED | (mmap.MAP_POPULATE if self._driver else 0)
            with path.open("rb") as file:
                memory = mmap.mmap(file.fileno(), skip + num_bytes, flags, mmap.PROT_READ, offset=offset - skip)
            try:
                return self._hold(memory, skip, read_only=True)
            except PinningRefused as error:
                logger.info("Copying weights to pinned RAM: the driver does not pin files in place (%s).", str(error))
                self._pins_files = False
            del memory  # mapped pages cannot be dropped
        return self.read_file(path, offset, num_bytes)

    def read_file(self, path: Path, offset: int, num_bytes: int) -> HostBytes:
        """A private copy. The page cache's is dropped."""
        copy = self.allocate(num_bytes)
        with path.open("rb") as file:
            file.seek(offset)
            if file.readinto(copy.data.numpy()) != num_bytes:
                raise StrataError(f"{path} has shrunk since its header was read. Start again.")
            os.posix_fadvise(file.fileno(), offset, num_bytes, os.POSIX_FADV_DONTNEED)
        return copy

    def share(self, file: int, num_bytes: int) -> torch.Tensor:
        """Memory that another process maps too. It serves for copies even if the driver will not pin it."""
        with suppress(PinningRefused):
            shared = self._hold(mmap.mmap(file, num_bytes), 0, read_only=False)
            if self.pinnable(LEAST_MARGIN) == LEAST_MARGIN:
                return shared.data
        logger.warning_once("Stages hand over more slowly, since the driver does not pin their shared memory.")
        return torch.frombuffer(mmap.mmap(file, num_bytes), dtype=torch.uint8)

    def _pin_pieces(self, most: int) -> list[mmap.mmap]:
        """They are outside the accounts, and pinned for as long as they are kept."""
        pieces: list[mmap.mmap] = []
        size = -(-most // (_NUM_PIECES * mmap.PAGESIZE)) * mmap.PAGESIZE
        with suppress(PinningRefused):
            while self._driver and len(pieces) * size < most:
                memory = self._new_memory(size)
                address = torch.frombuffer(memory, dtype=torch.uint8).data_ptr()
                self._driver.pin(address, size, False)
                weakref.finalize(memory, self._driver.unpin, address).atexit = False
                pieces.append(memory)
        return pieces

    def _new_memory(self, num_bytes: int) -> mmap.mmap:
        memory = mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_DONTFORK)
        memory.madvise(mmap.MADV_HUGEPAGE)  # pins several times faster
        if self._driver and self._driver.device.type == "cuda":  # which would touch every page anyway
            take_huge_pages(memory)
        return memory

    def _hold(self, memory: mmap.mmap, skip: int, read_only: bool) -> HostBytes:
        with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors, and says so
            data = torch.frombuffer(memory, dtype=torch.uint8)
        address, whole_pages = data.data_ptr(), len(memory) + -len(memory) % mmap.PAGESIZE
        device_address = self._driver.pin(address, whole_pages, read_only) if self._driver else address
        self.num_bytes += whole_pages
        self.pinned_file_bytes += (file_bytes := whole_pages if read_only and self._driver else 0)
        weakref.finalize(memory, self._release, address, whole_pages, file_bytes).atexit = False
        return HostBytes(data[skip:], device_address + skip)

    def _release(self, address: int, num_bytes: int, file_bytes: int) -> None:
        self.num_bytes -= num_bytes
        self.pinned_file_bytes -= file_bytes
        if self._driver:
            self._driver.unpin(address)
