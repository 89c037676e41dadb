"""The worker on a real card."""

import gc
from dataclasses import replace
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.model_executor.warmup.kernel_warmup import kernel_warmup
from vllm.utils.gc_utils import freeze_gc_heap
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.gpu.warmup import warmup_kernels
from vllm.v1.worker.worker_base import CompilationTimes

from strata_patches import capture_collections, delta_net_tiles, dry_graphs, graph_capture, kernel_keys
from strata_vllm.device.cards import Card, visible_cards
from strata_vllm.device.driver import Driver
from strata_vllm.engine.elastic_worker import ElasticWorker
from strata_vllm.engine.warmup import expert_kernels
from strata_vllm.experts.host import HostExperts

logger = init_logger(f"vllm.{__name__}")


class GpuWorker(ElasticWorker):
    def init_device(self) -> None:
        self.cache_config.gpu_memory_utilization = 0.001  # vLLM only checks that this share is free; our gauge decides
        kernel_keys.apply()
        super().init_device()

    def load_model(self, **kwargs: Any) -> None:
        super().load_model(**kwargs)
        delta_net_tiles.apply()

    def compile_or_warm_up_model(self) -> Any:
        graph_capture.apply(self._on_capture_failure)
        capture_collections.apply()
        return super().compile_or_warm_up_model()

    def _compile_or_warm_up_model(self) -> CompilationTimes:
        """vLLM's own, less what has been rehearsed, and less its last dummy step.

        That step takes the first request slots as it finds them, and a rehearsal has written only the host's half.
        """
        if not self.model_config.enforce_eager:
            self.model_runner.capture_model()
        set_random_seed(self.model_config.seed)
        self._maybe_activate_jit_monitor()
        gc.unfreeze()  # what has become garbage since the device was opened may hold VRAM
        freeze_gc_heap()
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def rehearse_stock_warm_up(self) -> None:
        if self.vllm_config.kernel_config.enable_jit_warmup:
            kernel_warmup(self)
            warmup_kernels(self.model_runner, self.execute_model, self.sample_tokens)
        if not self.model_config.enforce_eager:
            with dry_graphs.run_uncaptured():
                self.model_runner.capture_model(profile_only=True)

    def _before_loading(self) -> None:
        checkpoint = self.weights.checkpoint
        if checkpoint.gguf:
            sources = (each for number, each in checkpoint.gguf.experts.items() if number in self.assignment.layers)
            top_k, dtype = checkpoint.config["num_experts_per_tok"], self.model_config.dtype
            with self.compilers.rehearsing():
                expert_kernels.launch_each(map(HostExperts.in_gguf, sources), top_k, dtype, self.device)
            self.compilers.start(ram_to_leave=checkpoint.expert_bytes)

    def _open_card(self) -> Card:
        own = self.assignment.card
        return replace(visible_cards()[0], entry=own.card.entry if own else None)

    def _open_driver(self) -> Driver:
        return Driver(self.device)

    def _on_capture_failure(self, num_tokens: int, error: Exception) -> None:
        logger.warning(
            "%s could not capture the graph for %d tokens, so such steps run without one, more slowly. (%.200s)",
            self.memory.gauge.card, num_tokens, str(error),
        )  # fmt: skip
        self.forget_partial_step()
        torch.cuda.empty_cache()
