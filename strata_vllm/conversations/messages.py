"""What the scheduler's connector and the workers tell each other."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)
from vllm.v1.core.sched.output import SchedulerOutput

from strata_vllm.conversations.entries import Span


@dataclass(frozen=True)
class NeededLayers(KVConnectorHandshakeMetadata):
    """A worker's entries, without which there is no hit."""

    kv: frozenset[str]
    state: frozenset[str]


@dataclass(frozen=True)
class Job:
    """Every worker does each job for its own layers, and reports it once, whatever becomes of it."""

    name: str  # for a load, the request's id
    spans: list[Span]
    tables: tuple[list[int], ...]  # block ids, for each of vLLM's groups of layers
    first: int = 0  # the tokens before it are already in their blocks


@dataclass
class Jobs(KVConnectorMetadata):
    loads: list[Job] = field(default_factory=list)
    saves: list[Job] = field(default_factory=list)
    restored_tokens: int = 0  # since the start: only the scheduler knows that every worker succeeded
    are_blocks_wanted: bool = False  # a request found too few, so saves should let go of theirs


@dataclass
class Saved(KVConnectorWorkerMetadata):
    names: list[str]  # once for each worker

    def aggregate(self, other: "Saved") -> "Saved":
        return Saved(self.names + other.names)


def blocks_to_load(step: SchedulerOutput) -> Iterator[int]:
    if isinstance(jobs := step.kv_connector_metadata, Jobs):
        yield from (block for job in jobs.loads for table in job.tables for block in table)
