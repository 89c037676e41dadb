"""What a card's memory goes to, and how the rest is shared between experts, prompts and conversations."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np

from strata_placement.sizes import MIB, format_size

LARGEST_CHUNK, WORTHWHILE_CHUNK, SMALLEST_CHUNK = 32768, 8192, 256
SLACK_BYTES = 128 * MIB  # for what a decode step allocates outside its graph: logits and sampling
RUNTIME_BYTES = 600 * MIB  # before it can be measured: the CUDA context, kernels, graphs and vLLM's small buffers
GRAPH_SIZES = (1, 2, 4, 8, 16, 32, 64)  # in requests. Each graph costs VRAM, and padding routes nowhere.
DRAFTED_GRAPH_SIZES = (1, 4, 8, 16, 64)  # for each length of window
DECODE_TOKENS = 64  # a step of no more goes through decode's kernels
PROMPT_GRAPH_SIZES = (8, DECODE_TOKENS, 256, 512, 768)  # in tokens, as far as a card keeps memory for them
# A long prompt streams a layer in parts. With places for three of four, the link never waits for a place.
NUM_PARTS, NUM_PLACES = 4, 3
# A short prompt passes a layer through a buffer in so many rounds at most. Only in a graph do launches cost little.
STANDING_ROUNDS, BORROWED_ROUNDS = 16, 5


@dataclass(frozen=True)
class Ledger:
    """Bytes on one card."""

    dense: int
    runtime: int
    conversations: int
    prompt: int
    slots: int
    reserve: int

    @property
    def total(self) -> int:
        return sum(asdict(self).values())

    def __str__(self) -> str:
        return ", ".join(f"{item} {format_size(size)}" for item, size in asdict(self).items() if size)


@dataclass(frozen=True)
class PromptCost:
    """The memory that one chunk of a prompt borrows."""

    fixed: int
    per_token: int

    def of(self, num_tokens: int) -> int:
        return self.fixed + self.per_token * num_tokens

    def tokens_within(self, num_bytes: int) -> int:
        return max(0, num_bytes - self.fixed) // self.per_token


class Headroom(NamedTuple):
    """What a card has for KV blocks and a step's tokens together, and what each of those takes."""

    num_bytes: int
    block_bytes: int
    token_bytes: int
    chunk: int  # the longest step that is worth its loan, beside the blocks that are held now
    reserved_bytes: int = 0  # of `num_bytes`, which only a step that cannot do without should plan on

    def without_reserve(self) -> "Headroom":
        return self._replace(num_bytes=self.num_bytes - self.reserved_bytes, reserved_bytes=0)

    def tokens(self, num_blocks: float, blocks_per_token: float = 0.0) -> int:
        left = self.num_bytes - num_blocks * self.block_bytes
        return int(left // (self.token_bytes + blocks_per_token * self.block_bytes))


def graph_sizes(sizes: tuple[int, ...], wanted: int) -> list[int]:
    largest = min(wanted, sizes[-1])
    return [*(size for size in sizes if size < largest), largest]


def choose_chunk(cost: PromptCost, lendable: int, largest: int) -> int:
    """Each chunk streams the absent experts once, so longer is faster, but borrowed slots must be fetched again.

    A chunk takes up to three quarters of what can be lent, and all of it if need be to be worthwhile.
    """
    return min(largest, int(longest_chunks(cost.fixed, cost.per_token, lendable)))


def longest_chunks(fixed: Any, per_token: Any, lendable: Any) -> np.ndarray:
    """`choose_chunk` with no upper limit, on numbers or arrays."""
    num_bytes = np.maximum(lendable * 3 // 4 - fixed, np.minimum(WORTHWHILE_CHUNK * per_token, lendable - fixed))
    multiple = np.where(num_bytes >= 1024 * per_token, 1024, SMALLEST_CHUNK)
    return np.maximum(SMALLEST_CHUNK, num_bytes // (multiple * per_token) * multiple)


def conversation_limit(room: int, cost: PromptCost) -> int:
    """The most of `room` that KV and recurrent state may grow to. The rest keeps prompts and the cache working."""
    return max(room - max(room // 4, cost.of(1024)), (room - cost.of(SMALLEST_CHUNK)) // 2)


def room_for(conversations: Any, fixed: Any, per_token: Any) -> np.ndarray:
    """The least room whose `conversation_limit` reaches `conversations`, on numbers or arrays."""
    ample = np.maximum(conversations * 4 / 3, conversations + fixed + 1024 * per_token)
    return np.minimum(ample, 2 * conversations + fixed + SMALLEST_CHUNK * per_token)


@dataclass(frozen=True)
class PoolDemand:
    slot_bytes: int
    num_experts: int  # in all the layers that share the pool


def share_slots(pools: Sequence[PoolDemand], num_bytes: int, page_bytes: int) -> list[int]:
    """Slots for each pool within `num_bytes` of whole pages, so that every layer holds a like share of its experts."""
    sizes = [pool.slot_bytes * pool.num_experts for pool in pools]
    # Each page goes to the pool that has the least share so far.
    shares = [np.arange(-(-size // page_bytes)) * page_bytes / size for size in sizes]
    owners = np.repeat(np.arange(len(pools)), [len(each) for each in shares])
    given = owners[np.argsort(np.concatenate(shares), kind="stable")[: max(0, num_bytes // page_bytes)]]
    pages = np.bincount(given, minlength=len(pools)).tolist()
    return [min(pool.num_experts, n * page_bytes // pool.slot_bytes) for pool, n in zip(pools, pages, strict=True)]
