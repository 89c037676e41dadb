"""The token embedding, kept in RAM. A step needs a few rows of it, and VRAM is better spent on experts."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from strata_kernels.matmul import dense
from strata_kernels.quants import ggml
from strata_kernels.quants.types import QuantType
from strata_vllm.device.host_memory import HostBytes
from strata_vllm.layers.floats import FLOAT_TYPES
from strata_vllm.layers.linear import PackedLinearMethod, head_sources
from strata_vllm.layers.weights import ModelWeights
from strata_vllm.models.common.scope import EMBEDDING


def look_up_rows(table: HostBytes, qtype: QuantType, ids: torch.Tensor | None, out: torch.Tensor) -> torch.Tensor:
    """Fill `out` with the table's rows `ids`, or with its first rows. The GPU reads them in place."""
    blocks = table.data.view(-1, qtype.num_bytes(out.shape[1]))
    if not out.is_cuda:
        return out.copy_(ggml.dequantize(blocks[: len(out)] if ids is None else blocks[ids], qtype))
    dense.expand_rows(dense.PackedMatrix(table.device_address, qtype, len(blocks), out.shape[1]), out, ids)
    return out


class HostEmbedding(VocabParallelEmbedding):
    """Models build their embedding without asking the quantization config, so this class stands in for vLLM's."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if weights := _weights_being_loaded():
            is_tied = weights.checkpoint.config.get("tie_word_embeddings", True)  # it is then the head as well
            if weights.is_loading_draft:
                kwargs["quant_method"] = BorrowedMethod()
            elif weights.checkpoint.gguf:
                kwargs["quant_method"] = GgufEmbeddingMethod(weights)
            elif not is_tied:
                kwargs["quant_method"] = _FloatEmbeddingMethod(weights)
        super().__init__(*args, **kwargs)


class SharedHead(ParallelLMHead):
    """A draft model builds a head of its own before it is given the model's. That one gets no memory."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if (weights := _weights_being_loaded()) and weights.is_loading_draft:
            kwargs["quant_method"] = BorrowedMethod()
        elif weights and weights.checkpoint.gguf:  # not every model hands its head the config that keeps it packed
            kwargs["quant_config"] = get_current_vllm_config().quant_config
        super().__init__(*args, **kwargs)


def _weights_being_loaded() -> ModelWeights | None:
    weights = getattr(get_current_vllm_config().quant_config, "weights", None)
    return weights if isinstance(weights, ModelWeights) else None


class BorrowedMethod(QuantizeMethodBase):
    requires_device_loading = False

    def create_weights(self, layer: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        stub = torch.nn.Parameter(torch.empty(0), requires_grad=False)
        stub.weight_loader = lambda param, loaded_weight: None
        layer.register_parameter("weight", stub)

    def tie_weights(self, layer: torch.nn.Module, embed_tokens: torch.nn.Module) -> torch.nn.Module:
        return layer

    def apply(self, layer: torch.nn.Module, *args: Any, **kwargs: Any) -> torch.Tensor:
        raise TypeError("The draft has not been given the model's own layer.")

    embedding = apply


class _HostEmbeddingMethod(QuantizeMethodBase):
    requires_device_loading = False
    table: HostBytes
    qtype: QuantType

    def __init__(self, weights: ModelWeights) -> None:
        self._weights = weights

    def embedding(self, layer: VocabParallelEmbedding, ids: torch.Tensor) -> torch.Tensor:
        out = torch.empty(ids.numel(), layer.embedding_dim, dtype=layer.params_dtype, device=ids.device)
        # Placeholders for tokens that are yet to be sampled must not reach outside the table.
        rows = ids.flatten().clamp(0, layer.org_vocab_size - 1)
        return look_up_rows(self.table, self.qtype, rows, out).view(*ids.shape, -1)


class GgufEmbeddingMethod(_HostEmbeddingMethod):
    def create_weights(self, layer: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        gguf = self._weights.checkpoint.gguf
        assert gguf is not None
        (source,) = gguf.dense[EMBEDDING].parts
        self.table = self._weights.hold_embedding(source.num_bytes, (source.path, source.offset))
        self.qtype = source.qtype
        self.head = PackedLinearMethod(head_sources(gguf), self._weights.device)  # loaded if the layer is the head too
        self.head.create_weights(layer)

    def apply(self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return self.head.apply(layer, x, bias)


class _FloatEmbeddingMethod(_HostEmbeddingMethod):
    def create_weights(
        self, layer: VocabParallelEmbedding, *args: Any, params_dtype: torch.dtype, **kwargs: Any
    ) -> None:
        self.qtype = FLOAT_TYPES[params_dtype]
        self.table = self._weights.hold_embedding(self.qtype.num_bytes(layer.org_vocab_size * layer.embedding_dim))
        rows = self.table.data.view(params_dtype).view(layer.org_vocab_size, -1)
        stub = torch.nn.Parameter(torch.empty(0, dtype=params_dtype), requires_grad=False)
        stub.weight_loader = lambda param, loaded_weight: rows.copy_(loaded_weight)
        layer.register_parameter("weight", stub)

    def apply(self, layer: torch.nn.Module, *args: Any, **kwargs: Any) -> torch.Tensor:
        raise TypeError("An untied embedding is never used as the head.")
