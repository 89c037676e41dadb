"""For `--worker-cls`: Strata's worker with a gaming card's SMs, and a CPU lane with AVX2 alone."""

from typing import Any

from vllm.logger import init_logger
from vllm.utils.torch_utils import current_stream

from benchmarks.desktop import few_sms
from strata_kernels.host import dot_products
from strata_placement.sizes import GIB
from strata_vllm.engine.worker import StrataWorker

logger = init_logger(f"vllm.{__name__}")


def sms_for(cap: int | None) -> int:
    """An RTX 5070's, or about an RTX 3090's."""
    return 48 if cap is not None and cap <= 16 * GIB else 80


class DesktopWorker(StrataWorker):
    def init_device(self) -> None:
        dot_products.default_kernels = lambda: "avx2"
        self._num_sms = sms_for(self.read_launch().stages[self.rank].cards[0].cap)
        few_sms.hold_to(self._num_sms)
        super().init_device()

    def _make_model_runner(self) -> Any:
        current_stream()  # vLLM makes a stream of its own here, and leaves the default one, which has every SM
        if (num_sms := few_sms.count_sms_in_graph()) != self._num_sms:
            raise RuntimeError(f"A graph ran on {num_sms} SMs, not {self._num_sms}.")
        logger.info("The desktop profile holds kernels to %d SMs.", num_sms)
        return super()._make_model_runner()
