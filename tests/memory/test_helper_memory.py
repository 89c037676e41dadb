"""A stage and a helper that are made of one pretended GPU, in one process."""

from types import SimpleNamespace

import pytest
import torch

from strata_kernels.experts.compute import ExpertShape
from strata_kernels.quants.types import F16
from strata_placement.ledger import SLACK_BYTES, PromptCost
from strata_placement.sizes import GIB, MIB
from strata_vllm.device.gauge import Gauge
from strata_vllm.device.host_memory import HostMemory
from strata_vllm.engine.helper_cards import open_helpers, sizes_for
from strata_vllm.errors import StrataError
from strata_vllm.experts.cache import ExpertCache
from strata_vllm.experts.gpu_runner import GpuExperts
from strata_vllm.experts.host import HostExperts
from strata_vllm.experts.pools import PAGE_BYTES
from strata_vllm.experts.store import ExpertStore
from strata_vllm.memory.manager import VramManager
from strata_vllm.spec.launch import AssignedCard
from tests.support.host_driver import HostDriver, PretendCard

CONTEXT, RESERVE, STAGE_CAP, HELPER_CAP = 400 * MIB, 100 * MIB, 900 * MIB, 400 * MIB


def make_cards(has_process_figure=True, capacity=4 * GIB):
    driver = HostDriver(capacity)
    driver.upload = lambda copies: None  # only sizes matter here
    card, host = PretendCard(driver), HostMemory(driver)
    card.capability = (8, 6)
    if has_process_figure:
        card.process_bytes = lambda pid: CONTEXT + driver.used_bytes
    gauge = Gauge(card, STAGE_CAP, None)
    cards = [(AssignedCard(name="", index=0, reserve=RESERVE), Gauge(card, HELPER_CAP, gauge))]
    card.others_bytes = CONTEXT
    layers = [HostExperts(ExpertShape(1024, 512, F16, F16, F16), 16).allocate(host) for _ in range(14)]
    cache = ExpertCache(driver, ExpertStore(layers, host))
    memories = open_helpers(
        cards, lambda index: driver, driver, cache, host, torch.bfloat16, sizes_for(2, 16, 64), None
    )
    helpers = [each.helper for each in memories]
    memory = VramManager(
        driver, gauge, GpuExperts(driver, cache, 16, 16, helpers=helpers), RESERVE, PromptCost(0, 1), 64, memories
    )
    memory.open()
    return SimpleNamespace(driver=driver, card=card, stage=cache, helper=helpers[0], memory=memory)


@pytest.mark.parametrize("has_process_figure", [True, False])
def test_each_fills_its_own_cap_with_its_own_experts(has_process_figure):
    rig = make_cards(has_process_figure)
    for _ in range(2):
        rig.memory.guard()

    assert 0 <= STAGE_CAP - RESERVE - SLACK_BYTES - CONTEXT - rig.stage.num_bytes < PAGE_BYTES
    assert 0 <= HELPER_CAP - RESERVE - rig.helper.num_bytes < 2 * PAGE_BYTES
    assert rig.memory.ledger(0).runtime == CONTEXT
    assert rig.memory.helpers[0].ledger().total == rig.helper.num_bytes + RESERVE
    on_stage, on_helper = ~rig.stage.absent_experts(), ~rig.helper.cache.absent_experts()
    assert (on_stage | on_helper).sum() == rig.stage.num_slots + rig.helper.cache.num_slots


def test_the_helper_gives_way_first_and_returns():
    rig = make_cards()
    before = rig.stage.num_slots, rig.helper.cache.num_slots

    rig.card.others_bytes += rig.card.free_bytes() - RESERVE + MIB
    rig.memory.guard()
    assert rig.card.free_bytes() >= RESERVE
    assert (rig.stage.num_slots, rig.memory.helpers[0].pages_shed) == (before[0], 2)

    rig.card.others_bytes = CONTEXT
    rig.memory.guard()
    assert (rig.stage.num_slots, rig.helper.cache.num_slots) == before


def test_a_full_card_is_refused_by_name():
    with pytest.raises(StrataError, match=r"no VRAM to start GPU 3 .* --strata-helpers none"):
        make_cards(capacity=MIB)
