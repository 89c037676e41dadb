"""Device addresses that never move, with memory behind only some of them. Graphs stay valid as pages come and go."""

from collections.abc import Iterable, Set

import torch

from strata_vllm.device.driver import Driver


class PagedRange:
    """The device must be idle while pages change.

    In a `forgiving` range, pages without memory of their own share one scratch page. That is for buffers that vLLM's
    kernels own: dummy runs and padding rows touch places that no request has been given.
    """

    def __init__(self, driver: Driver, num_bytes: int, page_bytes: int, forgiving: bool = False) -> None:
        self._driver = driver
        self.page_bytes = page_bytes
        self.num_pages = -(-num_bytes // page_bytes)
        self.address = driver.reserve(self.num_pages * page_bytes)
        self._pages: dict[int, int] = {}
        self._scratch = driver.create_page(page_bytes) if forgiving else None
        if self._scratch is not None:
            for index in range(self.num_pages):
                self._map(index, self._scratch)
        self._bytes = driver.tensor_at(self.address, self.num_pages * page_bytes)
        self.tensor = self._bytes[:num_bytes]
        if forgiving:
            self._bytes[:page_bytes].zero_()
            driver.synchronize()

    @property
    def backed(self) -> Set[int]:
        return self._pages.keys()

    @property
    def backed_bytes(self) -> int:
        return len(self._pages) * self.page_bytes

    def first_pages(self, num_bytes: int) -> set[int]:
        return set(range(-(-num_bytes // self.page_bytes)))

    def keep_only(self, wanted: Set[int]) -> None:
        for index in self.backed - wanted:
            self._unmap(index)
            self._release(index, self._pages.pop(index))

    def back(self, wanted: Set[int]) -> None:
        """Give these pages memory, lowest first. On OutOfMemoryError, those done so far keep it."""
        added = []
        try:
            for index in sorted(wanted - self.backed):
                self._add(index)
                added.append(index)
        finally:
            if self._scratch is not None:  # vLLM's kernels count on buffers that start as zeros
                self.zero(added)

    def zero(self, indices: Iterable[int]) -> None:
        for index in indices:
            self._bytes[index * self.page_bytes :][: self.page_bytes].zero_()

    def _add(self, index: int) -> None:
        page = self._driver.create_page(self.page_bytes)
        if self._scratch is not None:
            self._unmap(index)
        try:
            self._map(index, page)
        except torch.OutOfMemoryError:
            self._release(index, page)
            raise
        self._pages[index] = page

    def _release(self, index: int, page: int) -> None:
        self._driver.release_page(page)
        if self._scratch is not None:
            self._map(index, self._scratch)

    def _map(self, index: int, page: int) -> None:
        self._driver.map(self.address + index * self.page_bytes, self.page_bytes, page)

    def _unmap(self, index: int) -> None:
        self._driver.unmap(self.address + index * self.page_bytes, self.page_bytes)
