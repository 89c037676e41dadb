"""For `--worker-cls`: long prompts always on int8 tensor cores, or never, whichever this card is faster at."""

from strata_kernels.int8 import product, sizes
from strata_kernels.matmul.dense import MAX_WINDOW_TOKENS
from strata_vllm.engine.warmup import int8_choice
from strata_vllm.engine.worker import StrataWorker


class Int8Worker(StrataWorker):
    """Dense layers take it for short prompts too, so that a check with few tokens reaches them."""

    def init_device(self) -> None:
        sizes.DENSE_TOKENS = (MAX_WINDOW_TOKENS + 1,)
        int8_choice.is_faster = lambda case, device: True
        super().init_device()


class NoInt8Worker(StrataWorker):
    def init_device(self) -> None:
        product.is_possible = lambda device, dtype: False
        super().init_device()
