"""The worker on a real card."""

from dataclasses import replace
from typing import Any

import torch
from vllm.logger import init_logger

from strata_patches import delta_net_tiles, graph_capture
from strata_vllm.engine.elastic_worker import ElasticWorker
from strata_vllm.memory.cards import Card, visible_cards
from strata_vllm.memory.driver import Driver

logger = init_logger(f"vllm.{__name__}")


class GpuWorker(ElasticWorker):
    def init_device(self) -> None:
        self.cache_config.gpu_memory_utilization = 0.001  # vLLM only checks that this share is free; our gauge decides
        super().init_device()

    def load_model(self, **kwargs: Any) -> None:
        super().load_model(**kwargs)
        delta_net_tiles.apply()

    def compile_or_warm_up_model(self) -> Any:
        graph_capture.apply(self._on_capture_failure)
        return super().compile_or_warm_up_model()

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
