"""Tells the user, now and then, that a card is under its reserve."""

import time

from vllm.logger import init_logger

from strata_placement.sizes import format_size
from strata_vllm.device.cards import Card
from strata_vllm.experts.pools import PAGE_BYTES

logger = init_logger(f"vllm.{__name__}")

WARNING_SECONDS = 60.0  # between two


class LowWarning:
    def __init__(self, card: Card) -> None:
        self._card, self._quiet_until = card, 0.0

    def give(self, free: int, reserve: int, pages: int, num_slots: int) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + WARNING_SECONDS
            logger.warning(
                "%s has %s free, under its reserve of %s. The expert cache gave up %s, and has %d slots until room "
                "returns. Close other programs on the card to get the speed back.",
                self._card, format_size(free), format_size(reserve), format_size(pages * PAGE_BYTES), num_slots,
            )  # fmt: skip
