"""The model's packed head, as a draft uses it: only for some spans of the vocabulary, and with no copy."""

import math

import torch

from strata_kernels import reference
from strata_kernels.matmul import dense
from strata_kernels.matmul.spans import ALL_SPANS, wanted_rows
from strata_vllm.layers.embedding import GgufEmbeddingMethod
from strata_vllm.layers.linear import PackedLinearMethod


class PartialHead:
    def __init__(self, blocks: torch.Tensor, matrix: dense.PackedMatrix) -> None:
        self._blocks, self._matrix, self._spans = blocks, matrix, ALL_SPANS
        self._mask = torch.full((1,), ALL_SPANS, dtype=torch.int64, device=blocks.device)

    @classmethod
    def of(cls, head: torch.nn.Module) -> "PartialHead | None":
        """None for a head of floats from safetensors, which vLLM multiplies."""
        method = head.quant_method
        packed = method.head if isinstance(method, GgufEmbeddingMethod) else method
        return cls(*packed.parts[0]) if isinstance(packed, PackedLinearMethod) else None

    @property
    def scored_share(self) -> float:
        return sum(map(len, wanted_rows(self._spans, len(self._blocks)))) / len(self._blocks)

    def choose(self, spans: int) -> None:
        """Also for graphs that are already captured."""
        if spans != self._spans:
            self._mask.fill_(spans)
            self._spans = spans

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        logits = x.new_full((len(x), len(self._blocks)), -math.inf)
        if x.is_cuda:
            dense.linear(self._matrix, dense.as_input(x), logits, self._mask)
            return logits
        for rows in wanted_rows(self._spans, len(self._blocks)):
            blocks = self._blocks[rows.start : rows.stop]
            logits[:, rows.start : rows.stop] = reference.linear(blocks, self._matrix.qtype, x)
        return logits
