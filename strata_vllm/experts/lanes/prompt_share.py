"""The CPU's share of a middle-sized prompt, which the link would bound: its least busy absent experts.

The next layer's router guesses which those are, so that the others can still be streamed a layer ahead.
"""

import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from strata_kernels.experts.compute import ExpertShape
from strata_kernels.experts.grouping import LONG_TILE_PAIRS, group_pairs
from strata_kernels.host import prompt_rows, stopwatch
from strata_placement.cost.calibration import MIDDLE_PAIRS_PER_EXPERT, PROMPT_LAYER_SECONDS
from strata_placement.prompt_deal import PromptSpeeds, least_busy
from strata_vllm.experts.lanes.host import HostLane
from strata_vllm.experts.lanes.look_ahead import guess_experts
from strata_vllm.experts.store import reading


class Dealt(NamedTuple):
    """Masks of experts."""

    on_cpu: np.ndarray
    late: np.ndarray  # of this layer, to stream after all
    held_back: np.ndarray  # of the next layer, until it has routed


class Share(NamedTuple):
    layer: int
    experts: np.ndarray  # of each row
    pairs: torch.Tensor  # all the layer's, by expert
    ids: torch.Tensor  # as they are left to the card


class PromptShare:
    """Call `deal`, `hand_out` and `compute` for each layer. The host then waits for the card in every layer."""

    def __init__(self, lane: HostLane, routers: Sequence[torch.Tensor | None], device: torch.device) -> None:
        self.speeds: dict[ExpertShape, PromptSpeeds] = {}
        self.layer_seconds = PROMPT_LAYER_SECONDS  # that launching one takes
        self._lane, self._store, self._routers = lane, lane.store, routers
        self._tally = lane.tally
        self._counts, self._guessed = self._tally.numpy()[:-1].reshape(2, -1)
        self._since_last_layer = torch.zeros(2, dtype=torch.int64, device=device)
        self._event = torch.get_device_module(device).Event()
        self._most_rows = len(lane.box.x) // self._store.layers[0].shape.hidden
        self._dealt_at = self._launch_seconds = 0.0

    def is_possible(self, num_pairs: int) -> bool:
        has_routers = all(router is not None for router in self._routers)
        return bool(self._routers) and has_routers and num_pairs < MIDDLE_PAIRS_PER_EXPERT * self._store.num_experts

    def pays(self, absent: np.ndarray) -> bool:
        """Whether streaming these, [layers, experts], takes so long that launching a layer can hide behind it."""
        if not self.speeds:
            return False
        fetches = [self.speeds[layer.shape].lanes.fetch for layer in self._store.layers[: len(absent)]]
        return bool((absent.sum(axis=1) * fetches).mean() > 2 * self.layer_seconds)

    def deal(self, layer: int, x: torch.Tensor, ids: torch.Tensor, absent: np.ndarray, unsent: np.ndarray) -> Dealt:
        """`absent` is the trunk's mask, and `unsent` those of this layer that have been held back."""
        guesses = guess_experts(self._routers, layer + 1, x, ids.shape[1])
        prompt_rows.tally(self._tally, ids, ids if guesses is None else guesses.int(), self._since_last_layer)
        self._wait_for_card()
        self._dealt_at = time.perf_counter()
        busy_seconds = int(self._tally[-1]) / 1e9 + self._launch_seconds if layer else 0.0
        wanted = unsent & (self._counts > 0)
        on_cpu = self._choose(layer, self._counts, wanted, (absent[layer] & ~unsent).sum(), busy_seconds)
        held_back = np.zeros_like(unsent)
        if layer + 1 < len(absent):
            likely = absent[layer + 1] & (self._guessed > 0)
            held_back = absent[layer + 1] & ~likely | self._choose(layer + 1, self._guessed, likely, 0, busy_seconds)
        return Dealt(on_cpu, wanted & ~on_cpu, held_back)

    def hand_out(self, layer: int, x: torch.Tensor, ids: torch.Tensor, on_cpu: np.ndarray) -> Share:
        expert_at = np.repeat(np.arange(len(on_cpu)), self._counts)
        places = np.flatnonzero(on_cpu[expert_at])
        self._lane.box.ids.numpy()[: len(places)] = places
        share = Share(layer, expert_at[places], group_pairs(ids, len(on_cpu), LONG_TILE_PAIRS).pairs, ids.clone())
        prompt_rows.hand_out(self._lane.box, len(places), share.pairs, x, share.ids)
        self._event.record()
        return share

    def compute(self, share: Share, outputs: torch.Tensor) -> None:
        """On this thread, once the card has its own share queued."""
        lane, (layer, experts, pairs, _) = self._lane, share
        self._launch_seconds = time.perf_counter() - self._dealt_at
        if len(experts):
            assert lane.team is not None
            self._event.synchronize()
            lane.wait_until_idle()  # it may have the team reading n-gram rows
            x, out = (each.view(self._most_rows, -1)[: len(experts)] for each in (lane.box.x, lane.box.out))
            ids, addresses = torch.from_numpy(experts[:, None]), self._store.locate(layer, np.unique(experts), False)
            with reading(self._store.layers[layer]):
                lane.team.run(layer, addresses, x, ids, torch.ones(ids.shape, device="cpu"), out)
        prompt_rows.take_back(lane.box, len(experts), pairs, outputs)
        stopwatch.start(self._since_last_layer)

    def _choose(self, layer: int, pairs: np.ndarray, wanted: np.ndarray, num_sent: int, busy: float) -> np.ndarray:
        """Only those in RAM: the ring is the link's."""
        if not (speeds := self.speeds.get(self._store.layers[layer].shape)):
            return np.zeros_like(wanted)
        offered = wanted & self._store.holds(layer)
        return least_busy(speeds, pairs, offered, num_sent + (wanted & ~offered).sum(), busy, self._most_rows)

    def _wait_for_card(self) -> None:
        """But not for the link."""
        self._event.record()
        self._event.synchronize()
