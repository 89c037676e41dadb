"""All that a worker holds once its model is loaded. `build.py` makes it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput

from strata_vllm.device.driver import Driver
from strata_vllm.drafting.guesses import GuessingSpeculator
from strata_vllm.engine.host_side import HostSide
from strata_vllm.engine.warmup.compilers import Compilers
from strata_vllm.experts.cpu_runner import CpuExperts
from strata_vllm.experts.gpu_runner import GpuExperts
from strata_vllm.layers.weights import ModelWeights
from strata_vllm.memory.manager import VramManager
from strata_vllm.pictures.in_steps import PicturesInSteps
from strata_vllm.spec.launch import Assignment, Launch
from strata_vllm.stages.stage import Stage


@dataclass(frozen=True)
class Stock:
    """vLLM's own worker, and its methods as they are without Strata."""

    worker: Any
    load: Callable[[], None]
    execute: Callable[[SchedulerOutput], Any]
    sample: Callable[[Any], Any]

    @property
    def config(self) -> VllmConfig:
        return self.worker.vllm_config

    @property
    def runner(self) -> Any:
        return self.worker.model_runner

    @property
    def speculator(self) -> GuessingSpeculator | None:
        return speculator if isinstance(speculator := self.runner.speculator, GuessingSpeculator) else None

    @property
    def models(self) -> list[Any]:
        """The model, and any draft's."""
        return [self.runner.get_model(), *([self.speculator.model] if self.speculator else [])]

    @property
    def is_cuda(self) -> bool:
        return self.worker.device.type == "cuda"


@dataclass(frozen=True)
class OnCard:
    driver: Driver
    experts: GpuExperts
    memory: VramManager


@dataclass(frozen=True)
class Runtime:
    launch: Launch
    stock: Stock
    weights: ModelWeights
    host: HostSide
    compute: OnCard | CpuExperts
    stage: Stage | None  # if there are several
    compilers: Compilers
    pictures: PicturesInSteps | None = None  # of the first stage, if there is a tower

    @property
    def assignment(self) -> Assignment:
        return self.launch.stages[self.stock.worker.rank]

    @property
    def card(self) -> OnCard | None:
        return self.compute if isinstance(self.compute, OnCard) else None

    def check_sources(self) -> None:
        """Raises if what a step computed from may have been wrong. Call before its result is used."""
        if self.card and self.card.experts.lane:
            self.card.experts.lane.check()
        self.host.watch.check()
