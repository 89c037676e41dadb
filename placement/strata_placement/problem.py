"""A model, a rig and the options, checked against each other."""

from collections.abc import Sequence
from dataclasses import dataclass

from strata_placement.cards import OLDEST_FOR_KERNELS, Card, choose_cards
from strata_placement.cost import calibration
from strata_placement.errors import PlanError
from strata_placement.model import Model, longest_context, needs_bfloat16
from strata_placement.options import AUTO_DRAFT_TOKENS, WORKLOADS, PlanOptions, Workload
from strata_placement.rig import Host, Rig
from strata_placement.sizes import GIB, MIB, format_size

_UNLIMITED_CONTEXT = 1 << 20  # for a config that states none


@dataclass(frozen=True)
class Problem:
    model: Model
    host: Host
    cards: tuple[Card, ...]  # by rank, so that the order of listing decides nothing
    options: PlanOptions

    @classmethod
    def of(cls, model: Model, rig: Rig, options: PlanOptions) -> "Problem":
        problem = cls(model, rig.host, tuple(sorted(choose_cards(rig, options), key=lambda card: card.rank)), options)
        for check in (_check_host, _check_model, _check_roles, _check_split):
            check(problem)
        return problem

    @property
    def model_context(self) -> int:
        return longest_context(self.model.config) or _UNLIMITED_CONTEXT

    @property
    def workload(self) -> Workload:
        longest = self.options.max_model_len or self.model_context
        return WORKLOADS[self.options.workload].within(longest, self.options.max_num_seqs)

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

    def stage_obstacle(self, card: Card) -> str | None:
        return card.obstacle(needs_bfloat16(self.model.config))

    def helper_obstacle(self, card: Card) -> str | None:
        if card.gpu.capability < OLDEST_FOR_KERNELS:
            return card.obstacle(needs_bfloat16=False)
        largest_expert = max(layer.experts.num_bytes for layer in self.model.layers) // self.model.num_experts
        if (lack := card.reserve + calibration.HELPER_BYTES + largest_expert - card.budget) > 0:
            return f"it has {-(-lack // MIB):,} MiB too little for its reserve, its kernels and one expert"
        return None

    @property
    def stage_candidates(self) -> list[int]:
        return [i for i, card in enumerate(self.cards) if not card.must_help and not self.stage_obstacle(card)]

    def ram_budget(self, num_stages: int) -> int:
        """For experts."""
        total, model = int(self.host.ram_gib * GIB), self.model
        margin = max(calibration.RAM_MARGIN, int(total * calibration.RAM_MARGIN_SHARE))
        auto = total - margin - calibration.ENGINE_RAM - (num_stages - 1) * calibration.STAGE_RAM
        budget = (auto if self.options.ram is None else self.options.ram) - model.embedding_bytes * (not model.is_tied)
        return max(budget, _least_ram(model))

    def cpu_threads(self, num_stages: int) -> int:
        """The stages of a step take turns at the lane, and each further stage's process keeps a core."""
        spare = self.host.cores - calibration.BUSY_CORES - (num_stages - 1)
        return self.options.cpu_threads or min(calibration.MOST_THREADS, max(1, spare))


def _least_ram(model: Model) -> int:
    return max(layer.experts.num_bytes for layer in model.layers)


def _check_host(problem: Problem) -> None:
    options, host, least = problem.options, problem.host, _least_ram(problem.model)
    if options.ram is not None and options.ram < least:
        raise PlanError(
            f"--strata-ram is {format_size(options.ram)}, but one layer's experts take {format_size(least)}. Raise it."
        )
    wanted = min(options.ram or least, sum(layer.experts.num_bytes for layer in problem.model.layers))
    if (lack := wanted + calibration.ENGINE_RAM - int(host.ram_gib * GIB)) > 0:
        raise PlanError(
            f"Experts need {format_size(wanted)} of RAM and the engine about {format_size(calibration.ENGINE_RAM)}, "
            f"but the host has {host.ram_gib:g} GiB, which is {-(-lack // MIB):,} MiB too little. "
            + ("Lower --strata-ram, or leave it out." if options.ram else "Add RAM, or choose a smaller quant.")
        )
    if (options.cpu_threads or 0) > host.cores:
        raise PlanError(
            f"--strata-cpu-threads is {options.cpu_threads}, but the host has {host.cores} cores. Lower it."
        )


def _check_model(problem: Problem) -> None:
    options = problem.options
    if problem.context > problem.model_context:
        raise PlanError(
            f"--max-model-len is {problem.context:,}, but the model's context is {problem.model_context:,}. Lower it."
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
    if num_able <= len(split or ()):
        causes = "".join(
            f" {card} cannot: {cause}."
            for card in problem.cards
            if (cause := "--strata-helpers names it" if card.must_help else problem.stage_obstacle(card))
        )
        if not num_able:
            raise PlanError(f"No card can run the model's layers.{causes} One RTX 30 card or newer must be a stage.")
        raise PlanError(
            f"--strata-split makes {len(split or ()) + 1} stages, but only {num_able} of the cards can be one.{causes} "
            "Give fewer cuts, or more cards."
        )


def _check_split(problem: Problem) -> None:
    check_split(problem.options.split, len(problem.model.layers))


def check_split(split: Sequence[int] | None, num_layers: int) -> None:
    if split and split[-1] >= num_layers:
        raise PlanError(f"--strata-split: there is no layer {split[-1]}. Cut from 1 to {num_layers - 1}.")
