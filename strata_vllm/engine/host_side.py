"""Sets up what lives on the host once a model is loaded: the RAM tier, the CPU's threads, the profile and the trace."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from vllm.logger import init_logger

from strata_kernels.host.cpu_team import CpuTeam
from strata_kernels.quants import ggml
from strata_placement.sizes import format_size
from strata_vllm.device import machine
from strata_vllm.engine.profile_share import ProfileShare
from strata_vllm.experts.budgeted_store import BudgetedStore
from strata_vllm.experts.lanes.look_ahead import find_router
from strata_vllm.experts.store import ExpertStore
from strata_vllm.experts.trace import TraceWriter
from strata_vllm.formats.file_watch import FileWatch
from strata_vllm.layers.routed_experts import TieredExpertsMethod
from strata_vllm.layers.weights import ModelWeights
from strata_vllm.spec.launch import Launch

logger = init_logger(f"vllm.{__name__}")


class HostSide:
    def __init__(
        self, launch: Launch, rank: int, weights: ModelWeights, model: torch.nn.Module, config: Any, watch: FileWatch
    ) -> None:
        layers, checkpoint = weights.expert_layers, weights.checkpoint
        weights.file_views.clear()
        self.store = _open_store(weights)
        geometry = self._geometry = weights.num_trunk_layers, self.store.num_experts
        self.watch, self._memory = watch, weights.host
        self._is_on_tmpfs = machine.is_in_ram(checkpoint.expert_files or checkpoint.files)
        if not (checkpoint.gguf or self.store.handle or checkpoint.spec.has_ngram_table):
            watch.stop()  # everything has been copied

        found = [
            (name, module)
            for name, module in model.named_modules()
            if isinstance(getattr(module, "quant_method", None), TieredExpertsMethod)
        ]
        self.top_k: int = found[0][1].top_k
        self.routers = [find_router(model, name, (geometry[1], layers[0].shape.hidden)) for name, _ in found]

        self.team = None
        if launch.cpu_threads and ggml.has_dot_products():
            self.team = CpuTeam([layer.shape for layer in layers], geometry[1], launch.cpu_threads)
        elif launch.cpu_threads:
            logger.warning("This CPU lacks AVX2, so it computes no experts. --strata-libggml can name a build for it.")

        self._share = ProfileShare(launch, rank, checkpoint.profile_name, checkpoint.spec.expert_layers, geometry[1])
        self.profile = self._share.profile
        if self.profile.num_known:
            logger.info(
                "The caches start from the %s experts of %s.", f"{self.profile.num_known:,}", self.profile.source
            )
        # The draft's experts are in no profile, so that one serves with a draft and without. They are spread evenly.
        drafts = np.arange(geometry[0] * geometry[1], len(layers) * geometry[1])
        own = self.profile.ranking - self._share.first_row * geometry[1]
        own = own[(own >= 0) & (own < geometry[0] * geometry[1])]
        self.ranking = np.insert(own, np.arange(len(drafts)) * len(own) // max(1, len(drafts)), drafts)
        self.store.warm(self.ranking)
        max_tokens = config.scheduler_config.max_num_batched_tokens
        self.trace = TraceWriter(launch.trace, weights.host, geometry, self.top_k, max_tokens) if launch.trace else None

    def pinned_file_bytes(self) -> int:
        """Those that the kernel takes for page cache, which on tmpfs it does not."""
        return 0 if self._is_on_tmpfs else self._memory.pinned_file_bytes

    def keep_saving_profile(self, count_uses: Callable[[], np.ndarray]) -> None:
        self.profile.keep_saving(lambda: self._share.with_others(count_uses()[: self._geometry[0]]))


def _open_store(weights: ModelWeights) -> ExpertStore:
    layers, host = weights.expert_layers, weights.host
    if weights.ram_budget is None:
        return ExpertStore(layers, host)
    store = BudgetedStore(layers, host, weights.ram_budget - host.num_bytes, may_cache=weights.is_pinning_limited)
    cause = "The driver pins no more" if host.was_refused else "That is the budget (--strata-ram)"
    logger.log(
        logging.WARNING if host.was_refused else logging.INFO,
        "RAM holds %s of %s experts, in %s. %s, so what no card holds either is read from the model's files.",
        f"{store.num_resident:,}", f"{len(layers) * store.num_experts:,}", format_size(host.num_bytes), cause,
    )  # fmt: skip
    return store
