"""How much of a layer a helper card takes, from speeds measured at the start."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from strata_placement.deal import LEAST_GAIN, MISS_COMPUTE_SECONDS, LaneSpeeds

LOOK_UP_SECONDS = 8e-6  # a helper starts before the stage's look-up, and a miss after it
DENSE_PER_EXPERT_WORK = 2.0  # assumed: a long prompt's other work in a layer, against that of its routed experts
LEAST_LAYER_SECONDS, FASTEST_VRAM = 100e-6, 1e12


class Kind(IntEnum):
    """Of step. Each has its own kernels."""

    TOKEN = 0
    WINDOW = 1
    PROMPT = 2


PAIRS_PER_TILE = {Kind.TOKEN: 1, Kind.WINDOW: 8, Kind.PROMPT: 32}  # that share one read of their expert


@dataclass(frozen=True)
class Trip:
    """Seconds from the stage to the helper and back."""

    fixed: float
    per_token: float
    per_tile: float


@dataclass(frozen=True)
class HelperSpeeds:
    """Seconds, for one kind of expert."""

    trips: tuple[Trip, ...]  # for each kind of step
    fill: float  # an expert over the helper's link, while the stage's is busy
    stage: LaneSpeeds
    toll: float  # a token and its sum over the stage's link
    stage_per_pair: float  # in a long prompt


def idle_link_seconds(dense_bytes: np.ndarray | float) -> np.ndarray:
    """The least that a layer's dense work leaves the link idle: for its launches, or for reading its bytes."""
    return np.maximum(LEAST_LAYER_SECONDS, dense_bytes / FASTEST_VRAM)


def miss_seconds(speeds: LaneSpeeds, num_experts: int) -> np.ndarray:
    """The least that a stage needs for 0, 1, 2 ... misses, however it shares them with the CPU."""
    misses, on_cpu = np.arange(num_experts + 1)[:, None], np.arange(num_experts + 1)
    link = (misses - on_cpu) * speeds.fetch + (misses > on_cpu) * MISS_COMPUTE_SECONDS
    cpu = on_cpu * speeds.cpu + (on_cpu > 0) * speeds.cpu_fixed
    return LOOK_UP_SECONDS + np.where(on_cpu <= misses, np.maximum(link, cpu), np.inf).min(axis=1)


@dataclass(frozen=True)
class LongChunk:
    """One layer of a long prompt, as it is expected before it is routed."""

    num_tokens: int
    num_pieces: int  # that the helper computes it in
    top_k: int
    num_experts: int
    num_absent: int  # from the stage
    disk_seconds: float = 0.0  # for each expert streamed


def taken_in_long_prompt(speeds: HelperSpeeds, chunk: LongChunk, num_held: int) -> int:
    """How many absent experts the helper computes instead of their being streamed."""
    taken, trip = np.arange(num_held + 1), speeds.trips[Kind.PROMPT]
    num_pairs, toll = chunk.num_tokens * chunk.top_k, (taken > 0) * chunk.num_tokens * speeds.toll
    streamed = chunk.num_absent - taken
    stream = np.maximum(streamed * speeds.stage.fetch + toll, streamed * chunk.disk_seconds)
    # An expert's last tile in each piece is half empty, on average.
    tiles = max(num_pairs / chunk.num_experts / PAIRS_PER_TILE[Kind.PROMPT] + chunk.num_pieces / 2, chunk.num_pieces)
    there = chunk.num_pieces * trip.fixed + chunk.num_tokens * trip.per_token + taken * tiles * trip.per_tile
    here = num_pairs * speeds.stage_per_pair
    compute = DENSE_PER_EXPERT_WORK * here + np.maximum(here * (1 - taken / chunk.num_experts), (taken > 0) * there)
    seconds = np.maximum(stream, compute + toll)
    return int(seconds.argmin()) if seconds.min() < (1 - LEAST_GAIN) * seconds[0] else 0
