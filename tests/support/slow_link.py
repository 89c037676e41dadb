"""A worker that takes its link for a slow one, and 16 tokens for a long prompt. The CPU gets no share of decode."""

import torch

from strata_placement.cost import calibration
from strata_placement.deal import LaneSpeeds, deal_by_share
from strata_placement.prompt_deal import PromptSpeeds

if torch.cuda.is_available():
    from strata_vllm.engine.worker import StrataWorker as Base
else:
    from tests.support.simulated_card import SimulatedWorker as Base


class SlowLinkWorker(Base):
    def init_device(self):
        calibration.LONG_PAIRS_PER_EXPERT = 2
        super().init_device()

    def compile_or_warm_up_model(self):
        times, experts = super().compile_or_warm_up_model(), self.runtime.card.experts
        for index, layer in enumerate(experts.cache.layers):
            experts.cache.set_deal(index, deal_by_share(0, layer.num_experts))
            experts.prompt_share.speeds[layer.shape] = PromptSpeeds(LaneSpeeds(10, 3, 0), 3)
        return times
