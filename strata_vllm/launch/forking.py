"""The API server's part in a quick start: the engine is forked from it, so that vLLM is imported once."""

import gc
import os

from strata_vllm.device.cards import visible_cards
from strata_vllm.device.cpu import START_METHOD
from strata_vllm.launch.request import is_asked_on_command_line

_imported_for: list[tuple[int, int] | None] = []  # the capability of device 0 as vLLM was imported, if we chose to fork


def prefer_fork() -> None:
    """Call before vLLM's command line chooses to spawn. A user's own choice stands."""
    if START_METHOD not in os.environ and is_asked_on_command_line():
        os.environ[START_METHOD] = "fork"
        _imported_for.append(_first_capability())
        gc.disable()  # imports leave no garbage, and looking for it takes a sixth of their time


def prepare() -> None:
    """Call once the cards are chosen."""
    from strata_patches import forked_engine, server_started
    from strata_vllm.launch.announcement import announce

    if _imported_for:
        gc.freeze()
        gc.enable()
        if _imported_for.pop() != _first_capability():  # vLLM's modules have settled on another kind of card
            os.environ[START_METHOD] = "spawn"
    forked_engine.apply()
    server_started.apply(announce)


def _first_capability() -> tuple[int, int] | None:
    return next((card.capability for card in visible_cards()), None)
