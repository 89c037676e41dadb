"""Run hyper-connections on every card as vLLM does on RTX 30 and 40 cards: with cuBLAS and Triton.

From Hopper on, RTX 50 included, it compiles CuTe DSL kernels for them. It goes by the card's capability alone.
"""

from strata_patches.replace import require


class _BeforeHopper:
    def has_device_capability(self, capability: int) -> bool:
        return capability < 90

    def is_device_capability(self, capability: int) -> bool:
        return False

    is_device_capability_family = is_device_capability


def apply() -> None:
    from vllm.models.qwen4_exp.nvidia import hyperconnection

    require(hasattr(hyperconnection, "current_platform"), "Flash-Next's hyper-connection")
    hyperconnection.current_platform = _BeforeHopper()
