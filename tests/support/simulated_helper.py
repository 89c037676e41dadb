"""A simulated stage with a simulated helper, which is quick: tiny experts are never worth a measured round trip."""

from tests.support.simulated_card import SimulatedWorker  # isort: skip

from dataclasses import replace

from strata_vllm.engine import helper_cards
from strata_vllm.engine.warmup import prompts
from strata_vllm.spec.launch import AssignedCard
from tests.support.fault_workers import CrowdedCard, faults
from tests.support.helpers import speeds_of
from tests.support.host_driver import HostDriver, PretendCard
from tests.support.small_stage import keep_stage_small


class TuringCard(PretendCard):
    index, capability = 4, (7, 5)


class SimulatedHelpedWorker(SimulatedWorker):
    _helper_driver = HostDriver(capacity=1 << 30, granule=1 << 16)

    @property
    def assignment(self):
        card = CrowdedCard(TuringCard(self._helper_driver), faults() / "crowded-helper")
        helper = AssignedCard(card, cap=None, reserve=100 << 20, device_index=1)
        return replace(super().assignment, helpers=(helper,))

    def init_device(self):
        keep_stage_small()
        super().init_device()

    def _open_helper_driver(self, device_index):
        helper_cards.measure_helper = lambda *args: replace(speeds_of(), fill=1e-6)
        prompts.warm_up_prompts = lambda worker: None  # nothing is compiled
        return self._helper_driver
