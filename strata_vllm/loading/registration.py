"""Tells vLLM of Strata's quantization method, loader and embedding."""

from functools import cache

from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader import register_model_loader

from strata_vllm.loading.embedding import HostEmbedding
from strata_vllm.loading.gguf_loader import GgufLoader
from strata_vllm.loading.quant_config import StrataQuantConfig


@cache
def register() -> None:
    register_quantization_config("strata")(StrataQuantConfig)
    register_model_loader("strata_gguf")(GgufLoader)
    VocabParallelEmbedding.register_oot(HostEmbedding, name="VocabParallelEmbedding")
