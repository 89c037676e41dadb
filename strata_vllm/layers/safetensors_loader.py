"""vLLM's loader of safetensors, on the files that are held open, and with a check that nothing was left out."""

import os
from typing import Any

import torch
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from strata_vllm.layers.completeness import require_loaded
from strata_vllm.layers.file_views import find_mapping
from strata_vllm.layers.gguf_loader import with_packed_table
from strata_vllm.layers.quantized_safetensors import load_quantized
from strata_vllm.layers.weights import ModelWeights


class SafetensorsLoader(DefaultModelLoader):
    _weights: ModelWeights

    def create_model(self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = "") -> torch.nn.Module:
        self._weights = vllm_config.quant_config.weights
        if self._weights.checkpoint.spec.has_ngram_table:
            from strata_patches import ngram_shards

            ngram_shards.apply(self._locate)
        if self._weights.checkpoint.spec.has_latent_attention:
            from strata_vllm.layers.latent_prompts import prepare_latent_attention

            prepare_latent_attention(vllm_config)
        with with_packed_table(self._weights):
            return super().create_model(vllm_config, model_config, prefix)

    def load_weights(self, model: torch.nn.Module, model_config: ModelConfig) -> None:
        if self._weights.checkpoint.quantized:
            loaded = load_quantized(model, self._weights)
        else:
            loaded = model.load_weights(self.get_all_weights(model_config, model))
        require_loaded(model, loaded, self._weights)

    def _prepare_weights(self, *source: Any) -> tuple[str, list[str], bool, str]:
        """The folder, its files, that they are safetensors, and the name of an index, which is not needed again."""
        checkpoint = self._weights.checkpoint
        return str(checkpoint.path), [os.fspath(file) for file in checkpoint.files[1:]], True, ""

    def _locate(self, address: int) -> tuple[str, int]:
        if mapping := find_mapping(address, self._weights.checkpoint.files):
            file, offset = mapping.place_of(address)
            return os.fspath(file), offset
        return "", 0
