"""Each stage's ledger, in bytes. Arrays are [rows, stages]."""

import numpy as np

from strata_placement import estimates
from strata_placement.cost import calibration
from strata_placement.cost.kv import Kv
from strata_placement.cost.stages import Stages
from strata_placement.ledger import (
    DECODE_TOKENS,
    DRAFTED_GRAPH_SIZES,
    GRAPH_SIZES,
    PROMPT_GRAPH_SIZES,
    SLACK_BYTES,
    WORTHWHILE_CHUNK,
    graph_sizes,
    longest_chunks,
    room_for,
)


class Memory:
    def __init__(self, stages: Stages, keeps_chunk: bool) -> None:
        """`keeps_chunk` drops the margin that a chunk is chosen with, so that noise in VRAM does not move it."""
        problem, sums, layouts = stages.problem, stages.tables.layers, stages.layouts
        model, workload = problem.model, problem.workload
        self.head = stages.is_last * model.head.num_bytes
        tied_copy = model.is_tied * model.embedding_bytes * ((stages.first == 0) & ~stages.is_last)
        self.dense = stages.dense_bytes + self.head + tied_copy

        plain, drafted = (len(graph_sizes(each, problem.max_num_seqs)) for each in (GRAPH_SIZES, DRAFTED_GRAPH_SIZES))
        num_sizes = np.where(layouts.drafts > 0, drafted, plain)
        cards, is_alone = stages.tables.cards, layouts.helpers == 0  # a helper's share of a prompt is not captured
        self.standing_tokens = np.where(is_alone, cards.standing_tokens[layouts.cards], DECODE_TOKENS)
        num_prompt_sizes = np.searchsorted(PROMPT_GRAPH_SIZES, self.standing_tokens, side="right")
        num_graphs = num_sizes * (1 + layouts.drafts) + num_prompt_sizes
        self.graphs = num_graphs * stages.num_layers * calibration.GRAPH_BYTES_PER_LAYER
        self.graphs += stages.is_last * calibration.SAMPLER_BYTES + stages.has_draft * calibration.DRAFT_GRAPH_BYTES
        self.runtime = calibration.STAGE_BYTES + SLACK_BYTES + self.graphs
        self.runtime += is_alone * cards.standing_bytes[layouts.cards]
        self.room = cards.usable[layouts.cards] - self.dense - self.runtime

        self.kv, state = Kv(stages), stages.total(sums.state_bytes)
        states = calibration.STATES_IN_USE + layouts.drafts * calibration.STATES_PER_DRAFT_TOKEN
        in_use = workload.num_requests * states * state + self.kv.on_card(workload.num_requests * workload.num_tokens)
        self.most_state = (states + calibration.STATES_AT_MOST - calibration.STATES_IN_USE) * state
        longest = self.most_state + self.kv.on_card(problem.context)
        self.conversations = np.maximum(longest, np.minimum(in_use, self.room / 2))  # else requests wait their turn

        cost = estimates.prompt_cost(model, prefetch_bytes=0)
        self.prefetch_bytes = sums.prefetch_bytes[stages.first, stages.end - 1]
        self.prompt_fixed = cost.fixed + self.prefetch_bytes
        self.prompt_per_token = cost.per_token + stages.has_draft * 2 * stages.tables.residual_bytes
        most = self.most_state + self.kv.on_card(problem.paging.ram_tokens) if problem.paging else longest
        # For sliding windows vLLM wants room for every chunk in flight, in groups of layers that it pads.
        self.window_bytes = stages.total(sums.window_bytes) * 5 // 4
        self.tokens_in_flight = (layouts.num_stages + 1) * WORTHWHILE_CHUNK
        most = most + self.window_bytes * min(problem.context, self.tokens_in_flight)
        self.shortfall = np.maximum(room_for(most, self.prompt_fixed, self.prompt_per_token) - self.room, 0)

        self.lendable = self.room - np.minimum(in_use, self.conversations)  # while the workload runs
        self.longest_chunk = longest_chunks(self.prompt_fixed, self.prompt_per_token, self.lendable)
        if keeps_chunk:
            can_lend = self.loan(layouts.chunk) <= self.lendable
            self.longest_chunk = np.maximum(self.longest_chunk, can_lend * layouts.chunk)
        self.held = stages.share_of(self.lendable)
        # Short chunks let stages overlap, but each one streams the absent experts again.
        streams = self.held.min(axis=1, keepdims=True) < calibration.NEARLY_RESIDENT
        self.wanted_chunk = np.maximum(layouts.chunk, (streams & (not keeps_chunk)) * WORTHWHILE_CHUNK)  # [rows, 1]
        self.chunk = np.minimum(self.wanted_chunk, self.longest_chunk.min(axis=1, keepdims=True))
        if sums.window_bytes[-1]:  # a longer one would cost context
            self.chunk = np.minimum(self.chunk, WORTHWHILE_CHUNK)

    def loan(self, num_tokens: np.ndarray | int) -> np.ndarray:
        return self.prompt_fixed + num_tokens * self.prompt_per_token
