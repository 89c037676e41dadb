"""The seconds that each stage adds to a decode step. Arrays are [rows, stages]."""

import numpy as np

from strata_placement.cost import calibration, routing
from strata_placement.cost.memory import Memory
from strata_placement.cost.stages import Stages
from strata_placement.cost.tiers import Tiers
from strata_placement.helper_deal import idle_link_seconds
from strata_placement.model import Layer


class Decode:
    def __init__(self, stages: Stages, memory: Memory, tiers: Tiers) -> None:
        self._stages = stages
        problem, drafts = stages.problem, stages.window_drafts
        model, num_requests = problem.model, problem.workload.num_requests
        self._num_tokens = num_requests * (1 + drafts)
        self._expert_bytes = np.maximum(stages.expert_bytes, 1) / np.maximum(stages.num_experts, 1)
        self._expert_weights = np.maximum(stages.expert_weights, 1) / np.maximum(stages.num_experts, 1)
        routed = routing.routed_experts(model, self._num_tokens)
        self._expert_flops = 2 * self._expert_weights * self._num_tokens * model.top_k / routed
        # The draft block's first pass is counted with the layers. Each later one has a token for each request.
        later_passes = stages.has_draft * (drafts - 1)
        expert_layers = stages.expert_layers + later_passes * routing.routed_experts(model, num_requests) / routed

        held = memory.held
        self.miss_rate = routing.miss_rate(model, held)
        misses = routed * self.miss_rate
        hits = (routed - misses) * self._card_seconds(self._expert_bytes, self._expert_weights, self._expert_flops)
        self.handoffs = self._handoff_seconds()
        self.helped = np.zeros_like(misses)  # the share of routed experts that helpers compute
        if stages.has_helpers:
            taken = self._taken_by_helpers(held, routed, misses, hits)
            self.helped, misses = taken / routed, misses - taken
            num_helpers = stages.tables.helpers.count[stages.layouts.helpers]
            self.handoffs = self.handoffs + expert_layers * num_helpers * calibration.HELPER_LAYER_SECONDS
        self.on_card = self._dense_seconds(later_passes) + expert_layers * hits
        # The hits hide a few misses, but a layer's number of those varies, so not wholly.
        self.misses = expert_layers * (
            np.hypot(hits, calibration.MISS_FACTOR * misses * self._seconds_per_miss(misses)) - hits
        )
        from_disk = np.minimum(misses, routed * routing.miss_rate(model, 1 - tiers.on_disk))
        rows = (stages.first == 0) * model.has_ngram_table * self._num_tokens * calibration.TABLE_BYTES_PER_TOKEN
        self.disk = (expert_layers * from_disk * self._expert_bytes + rows) / stages.hosts.disk_rate
        self.network = stages.hosts.network_seconds(self._num_tokens * stages.tables.residual_bytes)
        self.stage_seconds = self.on_card + self.misses + self.disk + self.handoffs + self.network
        self.step_seconds = self.stage_seconds.sum(axis=1)
        self.tokens_per_step = routing.tokens_per_step(stages.layouts.drafts[:, 0])
        if stages.overlaps.any():
            self.tokens_per_step /= np.where(stages.overlaps[:, 0], self._pair_seconds() / self.step_seconds, 1)

    def pass_seconds(self) -> np.ndarray:
        """By row, of one more pass of the draft block for one request, with no miss."""
        model = self._stages.problem.model
        draft = model.draft or Layer()
        parts = (
            (1, draft.dense),
            (calibration.SCORED_SHARE, model.head),
            (model.top_k / model.num_experts, draft.experts),
        )
        num_bytes, num_weights = np.sum([(share * each.num_bytes, share * each.count) for share, each in parts], axis=0)
        on_card = self._card_seconds(num_bytes, num_weights, 2 * num_weights)[:, -1]
        return on_card + calibration.LAYER_SECONDS + calibration.DRAFT_PASS_SECONDS

    def state_copy_seconds(self) -> np.ndarray:
        """By row, of one token's recurrent state on the first stage."""
        stages = self._stages
        return (2 * stages.total(stages.tables.layers.state_bytes) / stages.memory_rate)[:, 0]

    def _pair_seconds(self) -> np.ndarray:
        """By row: of a window, and of the one that the first stage runs meanwhile. The later stages run that too only
        if the guess holds, so the two give the tokens of one window with all their drafts."""
        stages, drafts = self._stages, self._stages.window_drafts[:, 0]
        first, one_pass, copy = self.stage_seconds[:, 0], self.pass_seconds(), self.state_copy_seconds()
        rest, holds = self.step_seconds - first, calibration.ACCEPTANCE ** (drafts + 1)
        waits = (self.misses + self.disk) * (
            stages.hosts.node == 0
        )  # of those that share the first's CPU, RAM and disk
        both = np.maximum(first + (drafts + 1) * copy, rest) + np.minimum(waits[:, 0], waits[:, 1:].sum(axis=1))
        second = rest - (drafts - 1) * one_pass + calibration.PREPARING_SECONDS
        return np.maximum(first, (drafts + 1) * one_pass) + both + holds * second + (1 - holds) * 2 * copy

    def _card_seconds(self, num_bytes: np.ndarray, num_weights: np.ndarray, flops: np.ndarray) -> np.ndarray:
        """Blocks are decoded as they arrive, so the slower of the two sets the pace."""
        stages = self._stages
        return np.maximum(num_bytes / stages.memory_rate, num_weights / stages.decode_rate) + flops / stages.flop_rate

    def _dense_seconds(self, later_passes: np.ndarray) -> np.ndarray:
        stages, model = self._stages, self._stages.problem.model
        draft_passes = stages.has_draft * stages.window_drafts
        heads, draft = stages.is_last + draft_passes * calibration.SCORED_SHARE, (model.draft or Layer()).dense
        num_bytes = stages.dense_bytes + heads * model.head.num_bytes + later_passes * draft.num_bytes
        num_weights = stages.dense_weights + heads * model.head.count + later_passes * draft.count
        flops = 2 * self._num_tokens * (stages.dense_weights + stages.is_last * model.head.count)
        fixed = (stages.num_layers + later_passes) * calibration.LAYER_SECONDS
        fixed = fixed + draft_passes * calibration.DRAFT_PASS_SECONDS + stages.is_last * calibration.STEP_SECONDS
        return fixed + self._card_seconds(num_bytes, num_weights, flops)

    def _handoff_seconds(self) -> np.ndarray:
        """Every stage passes something on: the last returns the sampled tokens to the first."""
        stages = self._stages
        if stages.layouts.num_stages == 1:
            return np.zeros_like(stages.link_rate)
        return calibration.HANDOFF_SECONDS + 2 * self._num_tokens * stages.tables.residual_bytes / stages.link_rate

    def _seconds_per_miss(self, misses: np.ndarray) -> np.ndarray:
        """Misses are dealt between the link and the CPU, whose fixed cost those of one layer share.

        That cost is spread over the whole model's mean number of misses. Spread stage by stage, it would favour
        lopsided cuts for gains smaller than the model's error.
        """
        stages, problem = self._stages, self._stages.problem
        layers = stages.expert_layers
        mean = np.maximum((misses * layers).sum(axis=1, keepdims=True) / layers.sum(axis=1, keepdims=True), 1e-9)
        fetch, share = self._expert_bytes / stages.link_rate, problem.options.cpu_share
        compute = np.maximum(
            self._expert_weights / (stages.hosts.threads * calibration.CPU_WEIGHTS_PER_SECOND),
            self._expert_bytes / (stages.hosts.ram_rate * calibration.RAM_EFFICIENCY),
        )
        if share is not None:
            wakes = -np.expm1(-mean * share) / mean
            return np.maximum((1 - share) * fetch, share * compute + wakes * calibration.CPU_LAYER_SECONDS)
        wakes = -np.expm1(-mean) / mean  # a layer with no miss pays nothing
        dealt = (compute + wakes * calibration.CPU_LAYER_SECONDS) * fetch / (fetch + compute)
        undivided = wakes * (compute + calibration.CPU_LAYER_SECONDS)  # a lone miss cannot be shared
        return np.minimum(fetch, np.maximum(dealt, undivided))

    def _helper_slot_worth(self) -> np.ndarray:
        """A helper follows the text as fast as its link fills slots, which is during each layer's dense work."""
        stages = self._stages
        idle_link = idle_link_seconds(stages.dense_bytes / stages.num_layers)
        fill = self._expert_bytes * stages.tables.helpers.link_byte_seconds[stages.layouts.helpers]
        tokens = np.maximum(1, fill / idle_link) * routing.tokens_per_step(stages.window_drafts)
        return np.interp(tokens, *np.transpose(calibration.HELPER_SLOT_WORTH))

    def _taken_by_helpers(
        self, held: np.ndarray, routed: np.ndarray, misses: np.ndarray, hit_seconds: np.ndarray
    ) -> np.ndarray:
        """Of a layer's misses, those that the helpers hold and can finish before the stage is done with the rest."""
        stages, pools, pool = self._stages, self._stages.tables.helpers, self._stages.layouts.helpers
        together = np.minimum(1, held + stages.share_of(pools.room[pool] * self._helper_slot_worth()))
        within_reach = misses - routed * routing.miss_rate(stages.problem.model, together)
        transfer = 2 * self._num_tokens * stages.tables.activation_bytes
        latency = calibration.HELPER_LATENCY_SECONDS + transfer * (pools.link_byte_seconds[pool] + 1 / stages.link_rate)
        each = self._expert_bytes * pools.byte_seconds[pool] + self._expert_flops * pools.flop_seconds[pool]
        per_miss = self._seconds_per_miss(misses)
        in_time = (hit_seconds + misses * per_miss - latency) / (each + per_miss)
        return np.maximum(0, np.minimum(within_reach, in_time))
