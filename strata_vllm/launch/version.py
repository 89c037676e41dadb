"""Strata is written against the internals of one vLLM release."""

import sys
from importlib.metadata import version

from strata_vllm.launch.request import is_asked_on_command_line

SUPPORTED = "0.36."


def is_supported() -> bool:
    return version("vllm").startswith(SUPPORTED)


def refuse_when_asked() -> None:
    """Any other use of this vLLM goes on as if Strata were not installed."""
    message = (
        f"Strata needs vLLM {SUPPORTED}x, but {version('vllm')} is installed. Run: pip install 'vllm=={SUPPORTED}*'"
    )
    if is_asked_on_command_line():
        sys.exit(message)

    from strata_patches import refuse_engine

    refuse_engine.apply("strata", message)
