"""The one worker. It turns vLLM's calls into the runtime's, with a card or with none, alone or as a stage."""

from vllm.platforms import current_platform  # isort: skip

if current_platform.is_cpu():  # first: it stands in for CUDA's streams and events
    from strata_vllm.device.cpu.worker import PatchedCpuWorker as StockWorker
else:
    from vllm.v1.worker.gpu_worker import Worker as StockWorker  # type: ignore[no-redef]

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup
from vllm.v1.worker.worker_base import CompilationTimes

from strata_patches import before_hopper, default_stream, kernel_keys, uncompiled
from strata_placement.ledger import Headroom
from strata_vllm.device.cards import Card, list_cards
from strata_vllm.device.driver import Driver
from strata_vllm.engine import kv_cache, kv_paging
from strata_vllm.engine.build import build, open_gauges
from strata_vllm.engine.elastic_steps import ElasticSteps
from strata_vllm.engine.runtime import Stock
from strata_vllm.engine.serving import Serving
from strata_vllm.engine.steps import Steps
from strata_vllm.engine.warmup.phases import phase
from strata_vllm.engine.warmup.sequence import warm_up
from strata_vllm.memory.ram_kv.shape import BlockSplit
from strata_vllm.memory.ram_kv.store import PinnedKv
from strata_vllm.models.common.handover import take_over_checkpoint
from strata_vllm.spec.launch import AssignedCard, Launch
from strata_vllm.stages import peers
from strata_vllm.stages.failure import ending_on_error
from strata_vllm.stages.hidden_states import HiddenStates


class StrataWorker(StockWorker):
    """vLLM calls its methods in this order."""

    serving: Serving | None = None  # once warm-up is over
    _pinned_kv: PinnedKv | None = None

    def read_launch(self) -> Launch:
        return Launch.of(self.vllm_config)

    def open_card(self, assigned: AssignedCard) -> Card:
        return replace(list_cards()[assigned.index], entry=assigned.entry)

    def open_driver(self, device_index: int) -> Driver:
        return Driver(torch.device("cuda", device_index))

    def init_device(self) -> None:
        launch = self._launch = self.read_launch()
        if launch.pictures:  # or vLLM would build a tower on the card, and embed every step outside its graph
            self.model_config.multimodal_config.language_model_only = True
        self._gauges = open_gauges(launch, self.rank, self.open_card)
        self._checkpoint = take_over_checkpoint(launch.model, wants_draft=self.rank == len(launch.stages) - 1)
        self._checkpoint.family.patch_vllm(has_gpu=not current_platform.is_cpu())
        uncompiled.apply()
        if not current_platform.is_cpu():
            self.cache_config.gpu_memory_utilization = 0.001  # vLLM only checks that this is free; our gauge decides
            kernel_keys.apply()
            before_hopper.apply(before_hopper.ROUTER)
        if len(launch.stages) > 1:
            peers.join(self, launch.stages)
        with default_stream.kept():
            super().init_device()

    def load_model(self, **kwargs: Any) -> None:
        stock = Stock(self, partial(super().load_model, **kwargs), super().execute_model, super().sample_tokens)
        if len(self._launch.stages) > 1:  # with none, vLLM would make its own, and wait there for every stage's load
            self._pp_transport = HiddenStates(None, lambda: None, lambda: None)
        self.runtime = build(self._launch, self._checkpoint, stock, self._gauges, self.open_driver)
        if self.runtime.stage:
            self._pp_transport = self.runtime.stage.hidden_states

    def prepare_kv(self, groups: Sequence[KVCacheGroup], block_shares: Sequence[float] = (1.0,)) -> bool:
        """Returns whether this stage can page it."""
        pinned = kv_paging.pin(self.runtime, groups)  # first, since pinning takes a little VRAM too
        room = self._kv_room = kv_cache.measure(self.runtime, block_shares[self.rank])
        self._pinned_kv = pinned if pinned and kv_paging.fits(self.runtime, groups, pinned.shape, room) else None
        return self._pinned_kv is not None

    def determine_available_memory(self, all_can_page: bool = True) -> int:
        """The executor of several stages has prepared each, and gives the argument."""
        if not self.runtime.stage:
            layers = [self.get_kv_cache_layer_configs()]
            self.prepare_kv(get_global_kv_cache_groups(self.vllm_config, layers) if self._launch.kv_paging else ())
        if not all_can_page:
            self._pinned_kv = None
        return self._kv_room.capacity(self._pinned_kv.shape if self._pinned_kv else None)

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        runtime = self.runtime
        with kv_cache.allocating(runtime, kv_cache_config, self._pinned_kv) as ram_kv:
            super().initialize_from_config(kv_cache_config)
        self.steps = (ElasticSteps if runtime.card else Steps)(runtime, ram_kv)

    def compile_or_warm_up_model(self) -> CompilationTimes:
        with ending_on_error(self.runtime.stage):
            warm_up(self.runtime, self.steps)
            self.serving = Serving(self.runtime, self.steps)
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def headroom(self) -> list[Headroom]:
        return self.steps.headroom()

    def block_split(self) -> list[BlockSplit]:
        kv = self.steps.ram_kv
        return [kv.shape.split(kv.pages.ram_ids.stop)] if kv else []

    def block_bytes(self) -> int:
        return self.steps.mover.block_bytes

    def open_ram_cache(self, num_slots: int) -> None:
        """After all else that is pinned, since it can do without."""
        with phase("Taking RAM for idle conversations"):
            self.steps.size_ram_cache(num_slots)

    def pinned_file_bytes(self) -> int:
        return self.runtime.host.pinned_file_bytes()

    def execute_model(self, step: SchedulerOutput) -> Any:
        with ending_on_error(self.runtime.stage):
            return (self.serving or self.steps).execute(step)

    def sample_tokens(self, grammar_output: Any) -> Any:
        with ending_on_error(self.runtime.stage):
            return (self.serving or self.steps).sample(grammar_output)

    def shutdown(self) -> None:
        if self.serving:
            self.serving.stop()
        super().shutdown()
