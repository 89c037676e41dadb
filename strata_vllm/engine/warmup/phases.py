"""Says what a start is doing, and how long that took."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from vllm.logger import init_logger

logger = init_logger(f"vllm.{__name__}")


@contextmanager
def phase(doing: str) -> Iterator[None]:
    logger.info("%s ...", doing)
    began = time.monotonic()
    yield
    logger.info("%s took %.1f s.", doing, time.monotonic() - began)
