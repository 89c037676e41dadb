"""The seconds of a prompt, whose chunks overlap across the stages. Arrays are [rows, stages], and for one chunk."""

from typing import NamedTuple

import numpy as np

from strata_placement.cost import calibration, routing
from strata_placement.cost.memory import Memory
from strata_placement.cost.stages import Stages
from strata_placement.cost.tiers import Tiers
from strata_placement.ledger import WORTHWHILE_CHUNK


class Lanes(NamedTuple):
    """Seconds: of each lane, and of all three side by side."""

    compute: np.ndarray
    link: np.ndarray
    disk: np.ndarray
    together: np.ndarray


class Prefill:
    def __init__(self, stages: Stages, memory: Memory, tiers: Tiers) -> None:
        problem, model, workload = stages.problem, stages.problem.model, stages.problem.workload
        self._stages = stages
        self.num_tokens = workload.prompt_tokens * workload.num_requests
        num_chunks = np.ceil(self.num_tokens / memory.chunk)
        tokens = self._tokens = self.num_tokens / num_chunks
        self._touched = routing.touched_share(model, tokens)
        self._bytes = self._touched * stages.expert_bytes
        self._flops = 2 * tokens * stages.expert_weights * model.top_k / model.num_experts
        self._dense = 2 * tokens * stages.dense_weights / stages.flop_rate + stages.dense_bytes / stages.memory_rate
        self._experts = self._flops / stages.flop_rate + self._bytes / stages.memory_rate

        left = memory.lendable - memory.loan(np.minimum(memory.chunk, self.num_tokens))
        is_whole = left + memory.prefetch_bytes >= stages.expert_bytes  # nothing is then prefetched
        held = np.where(is_whole, 1, stages.share_of(left))
        self.held, self._on_disk = held, tiers.on_disk_with(held)
        self.lanes = self._lanes(1 - held, self._experts)
        if stages.has_helpers:
            helped = self._lanes_with_helpers(1 - held)
            pays = helped.together < self.lanes.together
            self.lanes = Lanes(*(np.where(pays, *either) for either in zip(helped, self.lanes, strict=True)))

        crossings = (stages.first > 0) * 1 + ~stages.is_last
        handoff = tokens * stages.tables.residual_bytes / stages.link_rate + calibration.HANDOFF_SECONDS
        self.chunk_seconds = self.lanes.together + crossings * handoff
        # Stages that overlap share their machine's RAM and disk. A chunk crosses the network while others run.
        hosts = stages.hosts
        self.network = hosts.network_seconds(tokens * stages.tables.residual_bytes)
        shared = np.maximum(
            hosts.total(self.lanes.link * stages.link_rate) / hosts.ram_rate, hosts.total(self.lanes.disk)
        )
        pace = np.maximum(np.maximum(self.chunk_seconds, self.network), shared).max(axis=1)
        self.seconds = (self.chunk_seconds + self.network).sum(axis=1) + (num_chunks[:, 0] - 1) * pace
        self.seconds += (stages.layouts.drafts[:, 0] > 0) * calibration.DRAFT_PROMPT_SECONDS
        # A prompt waits for its first chunk's rows, and later ones are read ahead.
        table_bytes = model.has_ngram_table * min(self.num_tokens, WORTHWHILE_CHUNK) * calibration.TABLE_BYTES_PER_TOKEN
        self.seconds += table_bytes / (problem.host.disk_gbps * 1e9)
        otherwise = np.maximum(self.lanes.compute, self.lanes.link)
        otherwise = np.maximum(otherwise, tiers.on_disk * self._bytes / hosts.disk_rate)
        # Of the seconds, those spent on reading what the loan itself has pushed out to the disk.
        self.pushed_out_seconds = num_chunks[:, 0] * np.maximum(self.lanes.disk - otherwise, 0).max(axis=1)
        lent = (memory.held - held) * stages.expert_bytes
        self.refill_seconds = (calibration.REFETCHED_SHARE * lent / stages.link_rate).max(axis=1)

    def _lanes(self, streamed: np.ndarray, expert_seconds: np.ndarray, other_traffic: np.ndarray | int = 0) -> Lanes:
        stages = self._stages
        compute = np.maximum(self._dense + expert_seconds, stages.num_layers * calibration.PROMPT_LAYER_SECONDS)
        link = (streamed * self._bytes + other_traffic) / stages.link_rate
        disk = np.minimum(streamed, self._on_disk) * self._bytes / stages.hosts.disk_rate
        stream = np.maximum(link, disk)
        # Only a chunk that needs every expert can have them sent before it has routed.
        unhidden = np.where(self._touched < 1, 1, calibration.UNHIDDEN_SHARE) * np.minimum(stream, compute)
        return Lanes(compute, link, disk, np.maximum(stream, compute) + unhidden)

    def _lanes_with_helpers(self, absent: np.ndarray) -> Lanes:
        """Helpers take experts off the link, until the stage would wait longer for them than for the link."""
        stages, pools, pool = self._stages, self._stages.tables.helpers, self._stages.layouts.helpers
        one_way = self._tokens * stages.tables.activation_bytes * stages.expert_layers
        traffic = one_way * (1 + pools.count[pool])  # one copy out, and one back from each helper
        round_trip = traffic / stages.link_rate + 2 * one_way * pools.link_byte_seconds[pool]
        streaming = self._bytes / stages.link_rate
        computing = self._flops * pools.flop_seconds[pool] + self._bytes * pools.byte_seconds[pool]
        spare_seconds = np.maximum(absent * streaming + traffic / stages.link_rate - self._dense - round_trip, 0)
        in_time = spare_seconds / (streaming + computing + 1e-12)
        helped = np.minimum(np.minimum(absent, stages.share_of(pools.room[pool])), in_time)
        expert_seconds = np.maximum(self._experts * (1 - helped), round_trip + helped * computing)
        return self._lanes(absent - helped, expert_seconds, traffic)
