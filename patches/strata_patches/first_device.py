"""Have vLLM look at device 0 afresh, once CUDA_VISIBLE_DEVICES has made that another card.

It asks for the capability while it is imported, and keeps the answer.
"""

from vllm.platforms import current_platform

from strata_patches.replace import require


def forget() -> None:
    if current_platform.is_cuda():
        require(hasattr(current_platform.get_device_capability, "cache_clear"), "vLLM's get_device_capability")
        current_platform.get_device_capability.cache_clear()
