import itertools
import mmap

import pytest

from strata_vllm.device import huge_pages
from strata_vllm.device.huge_pages import HUGE_PAGE, take_huge_pages

NUM_PAGES = 24


class Watched(mmap.mmap):
    advice = None

    def madvise(self, advice):
        self.advice = advice


@pytest.mark.parametrize(
    ("seconds", "num_touched", "advice"),
    [
        ([0.001] * NUM_PAGES, NUM_PAGES, None),
        ([0.04] + [0.001] * 23, NUM_PAGES, None),
        ([0.001] * 10 + [0.028] * 14, 13, mmap.MADV_NOHUGEPAGE),
    ],
    ids=["free RAM", "one slow page", "full RAM"],
)
def test_huge_pages_are_given_up_once_they_come_slowly(seconds, num_touched, advice, monkeypatch):
    memory = Watched(-1, NUM_PAGES * HUGE_PAGE - 100, flags=mmap.MAP_PRIVATE)
    memory[::HUGE_PAGE] = b"\1" * NUM_PAGES
    monkeypatch.setattr(huge_pages.time, "thread_time", itertools.accumulate([5, *seconds]).__next__)

    take_huge_pages(memory)

    assert memory[::HUGE_PAGE].count(0) == num_touched and memory.advice == advice
