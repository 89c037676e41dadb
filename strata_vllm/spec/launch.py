"""All that the engine and its workers are told. It is decided once, and travels in vLLM's `additional_config`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from strata_placement.paging import KvPaging
from strata_vllm.spec.pictures import Pictures

KEY = "strata_launch"


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class OpenFile(_Frozen):
    """One that the server's process holds open."""

    name: str
    link: str  # in /proc
    identity: tuple[int, int]
    stamp: tuple[int, int]


class ModelFiles(_Frozen):
    is_gguf: bool
    files: tuple[OpenFile, ...]
    overrides: dict[str, Any] | None
    has_draft: bool
    draft_files: tuple[OpenFile, ...]
    tower_files: tuple[OpenFile, ...] = ()  # an mmproj's


class AssignedCard(_Frozen):
    name: str  # for the log
    index: int  # as in nvidia-smi
    entry: int | None = None  # its place in --strata-gpus, if that makes several cards of one GPU
    cap: int | None = None
    reserve: int
    device_index: int = 0  # CUDA's, in this worker. Cards made of one GPU share it.


class Assignment(_Frozen):
    """One stage."""

    card: AssignedCard | None  # None with no GPU
    helpers: tuple[AssignedCard, ...]
    first_layer: int
    end_layer: int
    dense_bytes: int  # of its layers, and of the head and the draft if it is the last
    graph_bytes: int  # planned
    ram_budget: int | None  # None if all its experts fit
    disk_share: float  # planned, of its experts: those that neither RAM nor a card holds
    shared_cpu_threads: int  # while other stages run
    node: int | None = None  # if the stages are on several machines

    @property
    def layers(self) -> range:
        return range(self.first_layer, self.end_layer)

    @property
    def cards(self) -> tuple[AssignedCard, ...]:
        return (self.card, *self.helpers) if self.card else ()

    @property
    def visible_devices(self) -> str:
        """For CUDA_VISIBLE_DEVICES. vLLM picks kernels for device 0, so that is the stage's own card."""
        return ",".join(dict.fromkeys(str(card.index) for card in self.cards))

    def describe(self, rank: int) -> str:
        place = f" on {self.card.name}" if self.card else "" if self.node is None else f" on node {self.node}"
        return f"stage {rank} (layers {self.first_layer}-{self.end_layer - 1}{place})"


class Launch(_Frozen):
    """Fields that are named after a flag have its value."""

    model: ModelFiles
    stages: tuple[Assignment, ...]  # in the order of their layers
    cpu_threads: int  # of this machine, while one stage runs. With 0, the CPU computes no experts.
    is_replica: bool = False  # one of several engines behind the endpoint
    cpu_share: float | None
    cache: int | None
    draft_tokens: int | None
    draft_min_p: float
    ram_cache: int  # as planned, over all stages
    kv_resident: int | Literal["all"] | None = None
    kv_paging: KvPaging | None = None  # as planned
    node_ram_caches: tuple[int, ...] = ()  # each machine's part of that, if there are several
    pictures: Pictures | None = None
    disk_cache: int | None
    state_dir: Path
    libggml: Path | None
    profile: Path | None
    trace: Path | None

    @classmethod
    def of(cls, config: Any) -> "Launch":
        """From vLLM's arguments, or its configuration."""
        return cls.model_validate(config.additional_config[KEY])

    def num_parked_blocks(self, block_bytes: Sequence[int]) -> int:
        """`block_bytes` is by stage. Every machine needs room for its part of each block."""
        nodes = [stage.node or 0 for stage in self.stages]
        return min(
            room // max(1, sum(size for size, owner in zip(block_bytes, nodes, strict=True) if owner == node))
            for node, room in enumerate(self.node_ram_caches or (self.ram_cache,))
        )

    def attach(self, args: Any) -> None:
        """As plain values, since vLLM hashes its configuration as JSON."""
        plain = {name: str(value) if isinstance(value, Path) else value for name, value in self.model_dump().items()}
        args.additional_config = args.additional_config | {KEY: plain}
