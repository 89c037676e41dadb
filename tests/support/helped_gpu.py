"""The GPU worker, whose helpers are measured and then taken for quick: tiny experts are never worth a round trip."""

from dataclasses import replace

from strata_vllm.engine import helper_cards
from strata_vllm.engine.worker import StrataWorker
from strata_vllm.experts.lanes.helper import speeds
from tests.support.helpers import speeds_of
from tests.support.small_stage import keep_stage_small


class HelpedGpuWorker(StrataWorker):
    def init_device(self):
        helper_cards.measure_helper = lambda *args: replace(speeds_of(), fill=speeds.measure_helper(*args).fill)
        keep_stage_small()
        super().init_device()
