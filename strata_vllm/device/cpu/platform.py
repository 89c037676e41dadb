"""vLLM's CPU platform, less everything that needs its CPU build."""

import os
from typing import TYPE_CHECKING, Any

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

from strata_vllm.device.cpu import START_METHOD

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class TrialPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls) -> None:
        """The CUDA wheel has none for the CPU."""

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        """They are C++ kernels of the CPU build. The Triton ones run in the interpreter."""

    @classmethod
    def get_cpu_architecture(cls) -> CpuArchEnum:
        return CpuArchEnum.OTHER  # keeps vLLM off its x86 kernels

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return False  # the engine starts afresh with Triton's interpreter, even if this process found no Triton

    @classmethod
    def get_attn_backend_cls(cls, selected_backend: Any, attn_selector_config: Any, *args: Any, **kwargs: Any) -> str:
        if attn_selector_config.use_mla:
            return "strata_vllm.device.cpu.latent_attention.LatentAttentionBackend"
        return "strata_vllm.device.cpu.attention.TorchAttentionBackend"

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        scheduler, parallel = vllm_config.scheduler_config, vllm_config.parallel_config
        as_on_a_gpu = scheduler.async_scheduling, parallel.distributed_executor_backend
        start_method = os.environ.get(START_METHOD, "spawn")
        cache = vllm_config.cache_config  # its own kernels for latent attention could not go on from a cache
        continuing = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching
        super().check_and_update_config(vllm_config)
        scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching = continuing
        os.environ[START_METHOD] = start_method
        scheduler.async_scheduling, parallel.distributed_executor_backend = as_on_a_gpu
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
