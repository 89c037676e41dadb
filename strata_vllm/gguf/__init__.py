"""GGUF models, checked from their headers and presented with Hugging Face's names, shapes and conventions."""

from strata_vllm.gguf.experts import ExpertMatrices, LayerExperts
from strata_vllm.gguf.header import FileTensor
from strata_vllm.gguf.model import GgufModel, open_gguf
from strata_vllm.gguf.weights import Weight

__all__ = ["ExpertMatrices", "FileTensor", "GgufModel", "LayerExperts", "Weight", "open_gguf"]
