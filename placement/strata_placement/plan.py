"""The planner's answer."""

from dataclasses import dataclass

from strata_placement.cards import Card
from strata_placement.ledger import DECODE_TOKENS, WORTHWHILE_CHUNK, Ledger
from strata_placement.options import Workload
from strata_placement.paging import KvPaging


@dataclass(frozen=True)
class Role:
    card: Card
    ledger: Ledger  # between prompts, with the context full
    slots: int  # in that ledger

    @property
    def free_bytes(self) -> int:
        """With the reserve."""
        return self.card.budget - self.ledger.total + self.ledger.reserve


@dataclass(frozen=True)
class Stage(Role):
    layers: range
    num_experts: int  # with the draft's
    working_slots: int  # while the workload runs, which may fill less of the context
    head_bytes: int  # part of the ledger's dense
    draft_bytes: int  # likewise
    graph_bytes: int  # part of the ledger's runtime
    disk_share: float = 0.0  # of its experts, that neither RAM nor a card holds
    standing_tokens: int = DECODE_TOKENS  # of the longest prompt that has a graph, and borrows nothing


@dataclass(frozen=True)
class Helper(Role):
    stage: int  # that it helps, in Plan.stages


@dataclass(frozen=True)
class Prediction:
    decode_tps: float  # over all of the workload's requests
    prefill_tps: float
    request_s: float
    weighed_s: float  # what the planner minimises: less of the disk reads that only a fresh prompt has
    decode_limit: str
    prefill_limit: str
    decode_correction: float = 1.0  # what measurements have multiplied the cost model's time by
    prefill_correction: float = 1.0
    full_decode_tps: float | None = None  # of one request that fills the context; not for runners-up


@dataclass(frozen=True)
class NodeShare:
    """One machine's part of the plan's figures of the same names."""

    ram_bytes: int
    disk_bytes: int
    ram_cache_bytes: int
    cpu_threads: int


@dataclass(frozen=True)
class Plan:
    model_name: str
    workload: Workload
    context: int  # the tokens that the ledgers hold
    longest_context: int  # that would fit
    stages: tuple[Stage, ...]  # in the order of their layers
    helpers: tuple[Helper, ...]
    prefill_chunk: int
    draft_tokens: int
    ram_bytes: int  # of experts
    disk_bytes: int
    cpu_threads: int
    max_num_seqs: int
    predicted: Prediction | None  # None with no GPU
    overlaps: bool = False  # the prediction is for two windows at a time, and `draft_tokens` has room for both
    vram_only_bytes: int = 0  # of experts, that RAM has no room for and need not hold
    ram_budgets: tuple[int | None, ...] = ()  # for each stage's weights; None where they all fit
    ram_cache_bytes: int = 0  # for idle conversations
    kv_paging: KvPaging | None = None
    kv_ram_bytes: int = 0  # for that
    picture_tokens: int = 0  # as in the model
    picture_bytes: int = 0
    idle: tuple[int, ...] = ()  # the rig's GPUs that have no role, counted through all nodes
    runners_up: tuple["Plan", ...] = ()
    reasons: tuple[str, ...] = ()
    change: str | None = None  # why the saved plan was given up
    warnings: tuple[str, ...] = ()
    nodes: tuple[NodeShare, ...] = ()  # if there are several machines

    @property
    def split(self) -> tuple[int, ...]:
        return tuple(stage.layers.start for stage in self.stages[1:])

    @property
    def has_cards(self) -> bool:
        return self.predicted is not None

    @property
    def largest_chunk(self) -> int:
        """A lone stage has no other to overlap with, so a chunk that memory has cut may grow back when room returns."""
        is_free = self.has_cards and len(self.stages) == 1
        return max(self.prefill_chunk, WORTHWHILE_CHUNK) if is_free else self.prefill_chunk

    @property
    def summary(self) -> str:
        parts = [f"layers {each.layers[0]}-{each.layers[-1]} on {each.card.short_name}" for each in self.stages]
        parts += [f"{each.card.short_name} helps {self.stages[each.stage].card.short_name}" for each in self.helpers]
        return ", ".join(parts)
