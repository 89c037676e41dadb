"""Under WSL2, vLLM pins none of its own buffers unless it is told to, and each step then waits for their copies."""

import os

from strata_vllm.launch.request import is_asked_on_command_line


def pin_vllms_buffers() -> None:
    """Call while vLLM is being imported, which is when it decides. Elsewhere than under WSL2, this changes nothing."""
    if is_asked_on_command_line():
        os.environ.setdefault("VLLM_WSL2_ENABLE_PIN_MEMORY", "1")
