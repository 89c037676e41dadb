"""What the user asks of a plan."""

from dataclasses import dataclass
from typing import Literal

from strata_placement import estimates
from strata_placement.sizes import GIB, MIB

DEFAULT_RESERVE = 700 * MIB
LEAST_AUTO_RAM_CACHE, MOST_AUTO_RAM_CACHE = 256 * MIB, 8 * GIB
MOST_CARDS = 8
AUTO_DRAFT_TOKENS, MOST_DRAFT_TOKENS = 3, 7
OVERLAPPED_DRAFT_TOKENS = (5, 7)  # room for two windows that overlap


@dataclass(frozen=True)
class Workload:
    """The request whose time the planner minimises."""

    prompt_tokens: int
    reply_tokens: int
    num_requests: int  # at once

    @property
    def num_tokens(self) -> int:
        return self.prompt_tokens + self.reply_tokens

    def within(self, max_model_len: int, max_num_seqs: int) -> "Workload":
        reply = min(self.reply_tokens, max_model_len // 2)
        return Workload(min(self.prompt_tokens, max_model_len - reply), reply, min(self.num_requests, max_num_seqs))


WORKLOADS = {"chat": Workload(8192, 512, 1), "agent": Workload(32768, 512, 1), "batch": Workload(1024, 512, 8)}


@dataclass(frozen=True)
class GpuChoice:
    name: str  # an index as in nvidia-smi, or the start of a UUID
    cap: int | None = None


@dataclass(frozen=True)
class PlanOptions:
    """None leaves the choice to the planner."""

    gpus: tuple[GpuChoice, ...] | None = None
    split: tuple[int, ...] | None = None  # the first layer of each later stage
    keeps_order: bool = False
    helpers: tuple[str, ...] | None = None
    workload: str = "chat"
    reserve: tuple[int, ...] = (DEFAULT_RESERVE,)  # for every card, or one each
    ram: int | None = None
    ram_cache: int | None = None  # the part of `ram` for idle conversations
    cpu_share: float | None = None
    cpu_threads: int | None = None
    mtp: str = "auto"  # "off", or the path of a draft that must be used
    draft_tokens: int | None = None
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    kv_cache_dtype: str = "auto"
    kv_resident: int | Literal["all"] | None = None  # tokens of each sparse layer that stay on the card

    @property
    def kv_value_bytes(self) -> int:
        return estimates.kv_value_bytes(self.kv_cache_dtype)
