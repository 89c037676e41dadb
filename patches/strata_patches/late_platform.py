"""Change vLLM's platform after it has been chosen.

vLLM chooses while it is imported, and its modules each keep a reference to the one instance. `LLM(...)` can only ask
for Strata later than that.
"""

from vllm.config import vllm as vllm_config
from vllm.platforms import current_platform

from strata_patches.replace import require


def apply(platform_class: type) -> None:
    if not isinstance(current_platform, platform_class):
        require(hasattr(vllm_config, "HAS_TRITON"), "vllm.config.vllm")
        current_platform.__class__ = platform_class
        vllm_config.HAS_TRITON = True  # in the engine's processes, which start afresh with the interpreter on
