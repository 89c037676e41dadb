"""A simulated stage with a simulated helper, which is quick: tiny experts are never worth a measured round trip."""

from tests.support.simulated_card import SimulatedWorker  # isort: skip

from dataclasses import replace

from strata_vllm.engine import helper_cards
from strata_vllm.engine.warmup import sequence
from strata_vllm.spec.launch import AssignedCard
from tests.support.fault_workers import CrowdedCard, faults
from tests.support.helpers import speeds_of
from tests.support.host_driver import HostDriver, PretendCard
from tests.support.small_stage import keep_stage_small


class TuringCard(PretendCard):
    index, capability = 4, (7, 5)


class SimulatedHelpedWorker(SimulatedWorker):
    _helper_driver = HostDriver(capacity=1 << 30, granule=1 << 16)

    helpers = (AssignedCard(name="a pretended helper", index=1, reserve=100 << 20, device_index=1),)

    def init_device(self):
        keep_stage_small()
        helper_cards.measure_helper = lambda *args: replace(speeds_of(), fill=1e-6)
        sequence._warm_up_prompts = lambda *args: None  # nothing is compiled
        super().init_device()

    def open_card(self, assigned):
        if assigned.device_index:
            return CrowdedCard(TuringCard(self._helper_driver), faults() / "crowded-helper")
        return super().open_card(assigned)

    def open_driver(self, device_index):
        return self._helper_driver if device_index else super().open_driver(device_index)
