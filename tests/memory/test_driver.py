"""Pages from a stand-in for libcuda that behaves as the driver does under WSL2."""

import contextlib
import ctypes

import pytest
import torch

from strata_placement.sizes import MIB
from strata_vllm.device import driver as driver_module
from strata_vllm.device.pages import PagedRange

PAGE, NOT_READY, UNKNOWN = 2 * MIB, 600, 999


class Libcuda:
    """It claims RDMA and then cannot map such a page. A full card says so only when access to a page is set."""

    def __init__(self, num_pages):
        self.num_pages, self.hiccups, self.flags, self.mapped, self.resident = num_pages, 0, {}, {}, set()

    def __getattr__(self, name):
        def call(*args):
            return getattr(type(self), f"_{name}", lambda *args: 0)(self, *args) or 0

        return call

    def _cuDeviceGetAttribute(self, value, *args):
        value._obj.value = 1

    def _cuMemGetAllocationGranularity(self, value, *args):
        value._obj.value = 65536

    def _cuMemCreate(self, handle, size, properties, flags):
        handle._obj.value = max(self.flags, default=0) + 1
        self.flags[handle._obj.value] = properties._obj.allocFlags.gpuDirectRDMACapable

    def _cuMemMap(self, address, size, offset, page, flags):
        assert address not in self.mapped
        self.mapped[address] = page

    def _cuMemSetAccess(self, address, *args):
        page = self.mapped[address]
        if self.flags[page]:
            return UNKNOWN
        if self.hiccups or len(self.resident | {page}) > self.num_pages:
            self.hiccups = max(0, self.hiccups - 1)
            return NOT_READY
        self.resident.add(page)

    def _cuMemUnmap(self, address, size):
        del self.mapped[address]

    def _cuMemRelease(self, page):
        del self.flags[page]
        self.resident.discard(page)


@pytest.fixture
def card(monkeypatch):
    library = Libcuda(num_pages=3)
    monkeypatch.setattr(driver_module._VirtualMemory, "_load_library", lambda self: library)
    monkeypatch.setattr(ctypes, "CDLL", lambda name: library)
    monkeypatch.setattr(torch.cuda, "set_device", contextlib.nullcontext)
    driver = driver_module.Driver(torch.device("cuda", 0))
    driver.tensor_at, driver.synchronize = lambda address, size: torch.empty(size, dtype=torch.uint8), lambda: None
    return library, driver


@pytest.mark.parametrize("forgiving", [False, True])
def test_a_card_that_is_not_ready_is_full_and_loses_no_page(card, forgiving):
    library, driver = card
    pages = PagedRange(driver, 5 * PAGE, PAGE, forgiving)

    with pytest.raises(torch.OutOfMemoryError):
        pages.back(set(range(5)))

    assert driver.granule == PAGE and pages.backed == set(range(3 - forgiving))
    assert len(library.flags) == 3 and len(library.mapped) == (5 if forgiving else 3)
    pages.keep_only(set())
    pages.back({4})
    assert len(library.flags) == 1 + forgiving


def test_a_card_that_is_not_ready_for_a_moment_gives_its_page(card):
    library, driver = card
    library.hiccups, pages = 2, PagedRange(driver, PAGE, PAGE)

    pages.back({0})

    assert pages.backed == {0}
