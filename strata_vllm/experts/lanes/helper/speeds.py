"""Measures a helper against its stage, on this machine's own experts."""

import time
from collections.abc import Callable

import numpy as np
import torch

from strata_kernels.experts.compute import ExpertPass
from strata_kernels.experts.grouping import group_pairs
from strata_kernels.host import stopwatch
from strata_kernels.host.cpu_team import CpuTeam
from strata_placement.deal import LaneSpeeds
from strata_placement.helper_deal import PAIRS_PER_TILE, HelperSpeeds, Kind, Trip
from strata_vllm.device.driver import Copies, Driver, list_copies
from strata_vllm.device.pages import PagedRange
from strata_vllm.experts.lanes.helper.card import Helper
from strata_vllm.experts.lanes.speeds import measure_lanes
from strata_vllm.experts.pools import PAGE_BYTES

NUM_SAMPLES, REPEATS, ROUNDS = 32, 3, 16
TOKENS = {Kind.TOKEN: 1, Kind.WINDOW: 4, Kind.PROMPT: 256}
KERNEL_SLOWDOWN = 1.1  # kernels that read RAM, against the copy engine that is timed here
NO_CPU_SECONDS = 1e3


def measure_helper(
    helper: Helper, stage_driver: Driver, team: CpuTeam | None, layer: int, dtype: torch.dtype
) -> HelperSpeeds:
    """Both cards must be idle, with room for a few dozen experts. `dtype` is the model's."""
    trial = _Trial(helper, stage_driver, layer, dtype)
    try:
        fetch, fill = trial.time_links()
        crossing = trial.shape.hidden * (dtype.itemsize + 4) / trial.shape.num_bytes  # a token and its sum, in experts
        trips = tuple(trial.time_trip(kind, crossing * (fetch + fill)) for kind in Kind)
        stage_per_pair = trial.time_stage()
    finally:
        trial.close()
    lanes = LaneSpeeds(fetch, NO_CPU_SECONDS, NO_CPU_SECONDS)
    if team:
        lanes = measure_lanes(stage_driver, helper.stage.store, team, layer)
    return HelperSpeeds(trips, fill, lanes, crossing * fetch, stage_per_pair)


def seconds_each(driver: Driver, run: Callable[[int], object]) -> float:
    """Of `run(round)`. On a card it is captured, as in decode, or Python's launches would be all that is timed."""
    run(0)
    driver.synchronize()
    if driver.device.type != "cuda":
        return _seconds(lambda: run(0), driver.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        for number in range(ROUNDS):
            run(number)
    return min(_seconds(graph.replay, driver.synchronize) for _ in range(REPEATS)) / ROUNDS


def _seconds(start: Callable[[], object], wait: Callable[[], object]) -> float:
    began = time.perf_counter()
    start()
    wait()
    return time.perf_counter() - began


class _Trial:
    """A sample of one layer's experts, in slots of its own on each card."""

    def __init__(self, helper: Helper, stage_driver: Driver, layer: int, dtype: torch.dtype) -> None:
        store = helper.stage.store
        self.shape, self._helper, self._stage, self._dtype = helper.shapes[layer], helper, stage_driver, dtype
        self._streams = torch.get_device_module(stage_driver.device)
        self._count, self._num_experts = min(NUM_SAMPLES, store.most_at_once), store.num_experts
        self._sources = store.locate(layer, np.arange(self._count), keep=False)[:, : self._count]
        self._offsets = np.cumsum([0, *self.shape.matrix_bytes[:2]])[:, None]
        self._offsets = self._offsets + np.arange(self._count) * self.shape.num_bytes
        self._here, self._there = (
            PagedRange(driver, self._count * self.shape.num_bytes, PAGE_BYTES)
            for driver in (stage_driver, helper.driver)
        )
        for pages in (self._here, self._there):
            pages.back(pages.first_pages(len(pages.tensor)))

    def close(self) -> None:
        for driver, pages in ((self._stage, self._here), (self._helper.driver, self._there)):
            driver.synchronize()
            pages.keep_only(set())

    def time_links(self) -> tuple[float, float]:
        """An expert to the stage, and one to the helper while the stage's link is busy: they may be the same link."""
        here, there, arrived = self._copies(self._here), self._copies(self._there), self._streams.Event()

        def to_both() -> None:
            for first in range(0, len(here), self._count):
                self._stage.upload(here[first : first + self._count])
                with self._helper.on_card():
                    self._helper.driver.upload(there[first : first + self._count])
            arrived.record(self._helper.stream)

        fetches, fills = [], []
        for _ in range(REPEATS):
            fetches.append(_seconds(lambda: self._stage.upload(here), self._stage.synchronize))
            fills.append(_seconds(to_both, arrived.synchronize))
            self._stage.synchronize()
        return KERNEL_SLOWDOWN * min(fetches) / self._count, KERNEL_SLOWDOWN * min(fills) / self._count

    def time_trip(self, kind: Kind, per_token: float) -> Trip:
        num_tokens, top_k = min(TOKENS[kind], self._helper.sizes.piece_tokens), self._helper.sizes.top_k
        spread = np.arange(num_tokens * top_k).reshape(num_tokens, top_k) % self._count
        alone = np.where(np.arange(top_k) == 0, 0 * spread, -1)
        (few, least), (many, most) = (self._time_ids(kind, ids) for ids in (alone, spread))
        per_tile = max(most - least, 0) / (many - few) if many > few else least / few
        return Trip(max(0, least - few * per_tile - num_tokens * per_token), per_token, per_tile)

    def time_stage(self) -> float:
        """A pair of a long prompt."""
        sizes = self._helper.sizes
        ids = np.arange(sizes.piece_tokens * sizes.top_k).reshape(-1, sizes.top_k) % self._count
        x, routed, _ = self._routed(ids)
        addresses = torch.from_numpy(self._here.address + self._offsets[:, np.arange(self._num_experts) % self._count])
        work = ExpertPass(self.shape, x, routed, addresses.contiguous().to(x.device))
        groups = group_pairs(routed, self._num_experts, pairs_per_tile=128)
        return seconds_each(self._stage, lambda _: work.run_range(groups, range(self._count))) / ids.size

    def _time_ids(self, kind: Kind, ids: np.ndarray) -> tuple[int, float]:
        """The tiles that `ids` make, and their round trip. Each round reads other slots, which no cache has."""
        helper, routed = self._helper, self._routed(ids)
        experts = torch.arange(self._num_experts, dtype=torch.int32, device=self._stage.device)
        slots = [(experts + number * helper.sizes.top_k) % self._count for number in range(ROUNDS)]
        watch = torch.zeros_like(helper.stopwatch)

        def run(number: int) -> None:
            helper.send_out(self.shape, routed, kind, self._there.address, slots[number])
            self._streams.current_stream().wait_stream(helper.stream)
            stopwatch.start(watch)  # or the next round would not have to come back to the stage's stream

        return int(np.ceil(np.bincount(ids[ids >= 0]) / PAIRS_PER_TILE[kind]).sum()), seconds_each(self._stage, run)

    def _routed(self, ids: np.ndarray) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        routed = torch.from_numpy(ids).to(self._stage.device, torch.int32)
        x = routed.new_ones(len(ids), self.shape.hidden, dtype=self._dtype)
        return x, routed, torch.ones_like(routed, dtype=torch.float32)

    def _copies(self, pages: PagedRange) -> Copies:
        return list_copies(pages.address + self._offsets, self._sources, np.array(self.shape.matrix_bytes)[:, None])
