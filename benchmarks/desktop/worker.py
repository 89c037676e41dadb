"""For `--worker-cls`: Strata's worker with a gaming card's SMs, and a CPU lane with AVX2 alone."""

from functools import cache
from typing import Any

import torch
from vllm.logger import init_logger

from benchmarks.desktop import few_sms
from strata_kernels import cards
from strata_kernels.host import dot_products
from strata_placement.sizes import GIB, MIB
from strata_vllm.device.driver import Driver
from strata_vllm.engine.worker import StrataWorker

logger = init_logger(f"vllm.{__name__}")


RTX_5070 = cards.Card(48, few_sms.GAMING_SHARED_BYTES, 48 * MIB, starts_early=True)
RTX_3090 = cards.Card(80, few_sms.GAMING_SHARED_BYTES, 6 * MIB, starts_early=False)  # Hopper deals SMs in eights


def card_for(cap: int | None) -> cards.Card:
    return RTX_5070 if cap is not None and cap <= 16 * GIB else RTX_3090


class DesktopWorker(StrataWorker):
    def init_device(self) -> None:
        dot_products.default_kernels = lambda: "avx2"
        card = card_for(self.read_launch().stages[self.rank].cards[0].cap)
        self._num_sms = card.num_sms
        few_sms.hold_to(self._num_sms)
        cards.card_of = cache(lambda device: card)
        # Strata's threads share the default stream, which has every SM. They get one of these in its place.
        stream, enter_thread = torch.cuda.Stream(), Driver.enter_thread
        torch.cuda.default_stream = lambda device=None: stream

        def enter_green_thread(self: Driver) -> None:
            enter_thread(self)
            torch.cuda.set_stream(stream)

        Driver.enter_thread = enter_green_thread  # type: ignore[method-assign]
        super().init_device()

    def _make_model_runner(self) -> Any:
        if (counts := few_sms.count_sms()) != (self._num_sms,) * 2:
            raise RuntimeError(f"A kernel ran on {counts[0]} SMs and a graph on {counts[1]}, not {self._num_sms}.")
        logger.info("The desktop profile holds kernels to %d SMs.", self._num_sms)
        return super()._make_model_runner()
