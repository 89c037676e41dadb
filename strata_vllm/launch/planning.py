"""The plan for this machine. The server and `strata plan` both get theirs here."""

import logging
import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from strata_placement.cards import OLDEST_FOR_KERNELS, OLDEST_WITH_BFLOAT16, choose_cards
from strata_placement.errors import PlanError
from strata_placement.options import GpuChoice, PlanOptions
from strata_placement.plan import Plan
from strata_placement.planner import make_replica_plans
from strata_placement.rig import Rig
from strata_placement.sizes import LARGEST
from strata_vllm.device import cards, machine
from strata_vllm.errors import StrataError
from strata_vllm.launch.probing.apart import RigProbe
from strata_vllm.launch.probing.rig import among_visible, disk_folder, unmeasured_rig, with_ram_before_start
from strata_vllm.models.common.checkpoint import Checkpoint
from strata_vllm.spec.model import ModelSpec

logger = logging.getLogger(f"vllm.{__name__}")


class Offer(NamedTuple):
    """What a machine brings to a plan."""

    rig: Rig
    options: PlanOptions
    is_measured: bool
    mapped_bytes: int  # of the model's files, if they are in RAM


class Planner:
    """It starts to measure the machine at once. Close it, or that may outlive a start that is refused."""

    def __init__(self, options: PlanOptions, model_path: Path, num_replicas: int = 1) -> None:
        self._num_replicas = num_replicas
        self._unmeasured = unmeasured_rig()
        try:
            self._options = among_visible(self._unmeasured, options)
            self._offered = choose_cards(self._unmeasured, self._options)
        except PlanError as error:
            raise StrataError(str(error)) from error
        self._names_cards = bool(options.gpus or options.split or options.helpers or len(options.reserve) > 1)
        used = [card for card in cards.visible_cards() if card.index in {each.index for each in self._offered}]
        self._probe = RigProbe(used, disk_folder(model_path)) if used else None

    def plans(self, checkpoint: Checkpoint, spec: ModelSpec, state_dir: Path | None, saves: bool) -> list[Plan]:
        """One for each replica. A plan on speeds that are only assumed is neither saved nor held to an earlier one."""
        rig, options, is_measured, mapped_bytes = self.offer(checkpoint, spec)
        try:
            return make_replica_plans(
                spec, rig, options, self._num_replicas, state_dir if is_measured else None, saves, mapped_bytes
            )
        except PlanError as error:
            raise StrataError(str(error)) from error

    def offer(self, checkpoint: Checkpoint, spec: ModelSpec) -> Offer:
        rig, options = self._measured, self._options
        if rig is None:
            rig = self._unmeasured
            options = (
                options
                if len(self._offered) <= self._num_replicas
                else replace(options, gpus=(self._likeliest_card(),))
            )
        in_place = checkpoint.expert_files if checkpoint.is_used_in_place else ()
        files = [file for file in in_place if os.path.exists(str(file))]
        wanted = spec.expert_bytes + spec.embedding_bytes + (options.ram_cache or 0)
        has_room = options.ram is None or options.ram >= wanted
        mapped_bytes = 0
        if files and has_room and machine.is_in_ram(files):  # they are pinned where they lie, but a budget would copy
            options, mapped_bytes = replace(options, ram=LARGEST), sum(file.stat().st_size for file in files)
        return Offer(with_ram_before_start(rig, mapped_bytes), options, self._measured is not None, mapped_bytes)

    def close(self) -> None:
        if self._probe:
            self._probe.close()

    @cached_property
    def _measured(self) -> Rig | None:
        try:
            return self._probe.result() if self._probe else None
        except StrataError as error:
            each = " for each replica" * (self._num_replicas > 1)
            if (self._names_cards or each) and len(self._offered) > self._num_replicas:
                raise StrataError(f"{error} One card{each}, named with --strata-gpus, can do without.") from error
            logger.warning("One card serves%s, planned for with a common desktop's speeds. %s", each, error)
            return None

    def _likeliest_card(self) -> GpuChoice:
        gpus = {card.index: card.gpu for card in self._offered}

        def suitability(index: int) -> tuple[bool, bool, int]:
            capability = gpus[index].capability
            return capability >= OLDEST_WITH_BFLOAT16, capability >= OLDEST_FOR_KERNELS, gpus[index].vram_mib

        return GpuChoice(str(max(gpus, key=suitability)))
