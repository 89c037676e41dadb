"""A model, a rig and the options, checked against each other."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from strata_placement.cards import OLDEST_FOR_KERNELS, Card, choose_cards
from strata_placement.cost import calibration
from strata_placement.errors import PlanError
from strata_placement.measurements import Measurement
from strata_placement.model import Model
from strata_placement.options import AUTO_DRAFT_TOKENS, OVERLAPPED_DRAFT_TOKENS, WORKLOADS, PlanOptions, Workload
from strata_placement.paging import KvPaging, KvSizes
from strata_placement.rig import Host, Network, Rig
from strata_placement.sizes import GIB, MIB, format_size

GPU_REQUESTS, CPU_REQUESTS = 16, 4
_UNLIMITED_CONTEXT = 1 << 20  # for a config that states none


@dataclass(frozen=True)
class Problem:
    model: Model
    host: Host
    cards: tuple[Card, ...]  # by rank, so that the order of listing decides nothing
    options: PlanOptions
    paging: KvPaging | None = None
    fills_context: bool = False  # the workload is then one request of the longest length
    nodes: tuple["Problem", ...] = ()  # if there are several machines, each by itself. `host` is then the first's.
    network: Network | None = None
    replica: tuple[int, int] | None = None  # which of how many, if this is a part of a machine
    num_stages: int | None = None  # if another replica has settled it
    measured: tuple[Measurement, ...] = ()

    @classmethod
    def of(cls, model: Model, rig: Rig, options: PlanOptions) -> "Problem":
        cards = sorted(choose_cards(rig, options), key=lambda card: card.rank)
        return cls(model, rig.host, tuple(cards), options).checked()

    def checked(self) -> "Problem":
        for check in (_check_host, _check_model, _check_roles, check_split):
            check(self)
        return self

    @property
    def machines(self) -> tuple["Problem", ...]:
        return self.nodes or (self,)

    @property
    def variant(self) -> str:
        """Ends the names of its files in the state folder."""
        if self.nodes:
            return f"-{len(self.nodes)}-nodes"
        return "-replica-{}-of-{}".format(*self.replica) if self.replica else ""

    @property
    def stage_counts(self) -> Sequence[int]:
        """vLLM gives every node the same number of stages."""
        if self.options.split or self.num_stages:
            return [self.num_stages or len(self.options.split or ()) + 1]
        step, most_each = len(self.machines), min(len(each.stage_candidates) for each in self.machines)
        return range(step, min(step * most_each, len(self.model.layers)) + 1, step)

    @property
    def model_context(self) -> int:
        return self.model.context or _UNLIMITED_CONTEXT

    @property
    def max_num_seqs(self) -> int:
        return self.options.max_num_seqs or (GPU_REQUESTS if self.cards else CPU_REQUESTS)

    @property
    def workload(self) -> Workload:
        longest = self.options.max_model_len or self.model_context
        usual = WORKLOADS[self.options.workload]
        return (Workload(longest, usual.reply_tokens, 1) if self.fills_context else usual).within(
            longest, self.max_num_seqs
        )

    @property
    def context(self) -> int:
        """The tokens that must fit. With no --max-model-len, the server takes what fits, so the workload's will do."""
        return self.options.max_model_len or self.workload.num_tokens

    @property
    def draft_counts(self) -> tuple[int, ...]:
        options = self.options
        if options.draft_tokens is not None:
            return (options.draft_tokens,)
        if self.model.draft is None or options.mtp == "off":
            return (0,)
        return tuple(range(0 if options.mtp == "auto" else 1, AUTO_DRAFT_TOKENS + 1))

    def overlapped_counts(self, num_stages: int) -> tuple[int, ...]:
        """Further numbers of drafts, each of which stands for two windows. Only a lone request's can overlap."""
        is_free = self.options.draft_tokens is None and any(self.draft_counts) and not self.replica
        return OVERLAPPED_DRAFT_TOKENS if is_free and num_stages > 1 and self.workload.num_requests == 1 else ()

    def options_of(self, card: Card) -> PlanOptions:
        return self.machines[card.node or 0].options

    def stage_obstacle(self, card: Card) -> str | None:
        return card.obstacle(self.model.needs_bfloat16)

    def helper_obstacle(self, card: Card) -> str | None:
        if card.gpu.capability < OLDEST_FOR_KERNELS:
            return card.obstacle(needs_bfloat16=False)
        largest_expert = self.model.largest_layer_expert_bytes // self.model.num_experts
        if (lack := card.reserve + calibration.HELPER_BYTES + largest_expert - card.budget) > 0:
            return f"it has {-(-lack // MIB):,} MiB too little for its reserve, its kernels and one expert"
        return None

    @property
    def stage_candidates(self) -> list[int]:
        return [i for i, card in enumerate(self.cards) if not card.must_help and not self.stage_obstacle(card)]

    @property
    def kv_ram_bytes(self) -> int:
        return KvSizes(self.model, self.options.kv_value_bytes).ram_bytes(self.paging.ram_tokens) if self.paging else 0

    def ram_for_weights(self, num_stages: int, other_bytes: int = 0) -> int:
        """For experts and the embedding. `other_bytes` will be taken besides."""
        asked = self.options.ram
        total = self.spare_ram(num_stages) - other_bytes if asked is None else asked - self.kv_ram_bytes
        return max(0, total - (self.options.ram_cache or 0))

    def spare_ram(self, num_stages: int) -> int:
        return spare_ram(int(self.host.ram_gib * GIB)) - (num_stages - 1) * calibration.STAGE_RAM - self.kv_ram_bytes

    def ram_for_experts(self, num_stages: int) -> int:
        budget = self.ram_for_weights(num_stages) - self.model.embedding_bytes
        return max(budget, self.model.largest_layer_expert_bytes)

    def cpu_threads(self, num_stages: int) -> int:
        """Stages take turns at the lane."""
        busy = busy_cores(self.host.cores, num_stages) if self.cards else 0
        return self.options.cpu_threads or min(calibration.MOST_THREADS, max(1, self.host.cores - busy))


def busy_cores(num_cores: int, num_stages: int = 1) -> int:
    """Beside a GPU, each stage keeps a core, since the lane's threads spin. On a large CPU, so does the API server."""
    return num_stages + (num_cores > calibration.SMALL_CPU_CORES)


def spare_ram(available: int) -> int:
    """What --strata-ram auto takes. It leaves a margin, since pinned pages can be neither swapped nor dropped."""
    margin = max(calibration.RAM_MARGIN, int(available * calibration.RAM_MARGIN_SHARE))
    return max(0, available - margin - calibration.ENGINE_RAM)


def _check_host(problem: Problem) -> None:
    options, host, least = problem.options, problem.host, problem.model.ring_bytes(1, 0 not in problem.draft_counts)
    if options.ram is not None and options.ram < least:
        raise PlanError(
            f"--strata-ram is {format_size(options.ram)}, but one layer's experts take {format_size(least)}. Raise it."
        )
    wanted = min(options.ram or least, problem.model.expert_bytes)
    if options.ram_cache and options.ram_cache > (most := min(options.ram or math.inf, problem.spare_ram(1)) - least):
        raise PlanError(
            f"--strata-ram-cache is {format_size(options.ram_cache)}, but one layer's experts leave only "
            f"{format_size(max(0, int(most)))} of {'--strata-ram' if options.ram else 'the spare RAM'}. Lower it."
        )
    if (lack := wanted + calibration.ENGINE_RAM - int(host.ram_gib * GIB)) > 0:
        raise PlanError(
            f"Experts need {format_size(wanted)} of RAM and the engine about {format_size(calibration.ENGINE_RAM)}, "
            f"but the host has {host.ram_gib:g} GiB, which is {-(-lack // MIB):,} MiB too little. "
            + ("Lower --strata-ram, or leave it out." if options.ram else "Close other programs, or add RAM.")
        )
    if (options.cpu_threads or 0) > host.cores:
        raise PlanError(
            f"--strata-cpu-threads is {options.cpu_threads}, but the host has {host.cores} cores. Lower it."
        )


def _check_model(problem: Problem) -> None:
    options = problem.options
    if problem.context > problem.model_context:
        raise PlanError(
            f"--max-model-len is {problem.context:,}, but the model's context is {problem.model_context:,}. Lower it, "
            """or stretch it with YaRN: --hf-overrides '{"rope_parameters": {"rope_type": "yarn", "factor": 4}}'"""
        )
    if problem.model.has_pooled_kv and options.kv_value_bytes != 2:
        raise PlanError(f"--kv-cache-dtype does not work with {problem.model.name}, whose KV is 16-bit. Leave it out.")
    if isinstance(options.kv_resident, int) and not problem.model.attended_tokens:
        raise PlanError(
            f"--strata-kv-resident needs sparse attention, and {problem.model.name} reads all its KV at every step. "
            "Leave it out. --kv-cache-dtype fp8 halves the KV."
        )
    if options.draft_tokens and options.mtp == "off":
        raise PlanError(f"--strata-draft-tokens is {options.draft_tokens}, but --strata-mtp is off. Leave one out.")
    if any(problem.draft_counts) and problem.model.draft is None:
        raise PlanError("--strata-draft-tokens needs an MTP block, and the model has none. Name one with --strata-mtp.")


def _check_roles(problem: Problem) -> None:
    for card in problem.cards:
        if card.must_help and (obstacle := problem.helper_obstacle(card)):
            raise PlanError(f"--strata-helpers: {card} cannot be a helper: {obstacle}. Leave it out.")
    split, num_able = problem.options.split, len(problem.stage_candidates)
    if problem.cards and 0 < num_able < (problem.num_stages or 0):
        raise PlanError(
            f"Another replica has {problem.num_stages} stages, but only {num_able} of these cards can be one. "
            "List the cards in another order in --strata-gpus."
        )
    if problem.cards and num_able <= len(split or ()):
        causes = "".join(
            f" {card} cannot: {cause}."
            for card in problem.cards
            if (cause := "--strata-helpers names it" if card.must_help else problem.stage_obstacle(card))
        )
        if not num_able:
            raise PlanError(
                f"No card can run the model's layers.{causes} One RTX {30 if problem.model.needs_bfloat16 else 20} "
                "card or newer must be a stage. To serve on the CPU, slowly, set CUDA_VISIBLE_DEVICES to nothing."
            )
        raise PlanError(
            f"--strata-split makes {len(split or ()) + 1} stages, but only {num_able} of the cards can be one.{causes} "
            "Give fewer cuts, or more cards."
        )


def check_split(problem: Problem) -> None:
    split, layers = problem.options.split or (), problem.model.layers
    if split and split[-1] >= len(layers):
        raise PlanError(f"--strata-split: there is no layer {split[-1]}. Cut from 1 to {len(layers) - 1}.")
    for first, end in pairwise((0, *split, len(layers))):
        if not any(layer.experts.count for layer in layers[first:end]):
            raise PlanError(f"--strata-split makes a stage of layers {first}-{end - 1}, with no experts. Move a cut.")
