"""Tells vLLM of Strata's quantization method, loaders, embedding, head, speculative method and pictures."""

from functools import cache

from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.model_loader import register_model_loader
from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

from strata_patches import engine_ready, window_graphs
from strata_vllm.drafting.method import METHOD, DraftMethod, is_in_use
from strata_vllm.layers.embedding import HostEmbedding, SharedHead
from strata_vllm.layers.gguf_loader import GgufLoader
from strata_vllm.layers.quant_config import StrataQuantConfig
from strata_vllm.layers.safetensors_loader import SafetensorsLoader
from strata_vllm.pictures import processor


@cache
def register() -> None:
    register_quantization_config("strata")(StrataQuantConfig)
    register_model_loader("strata_gguf")(GgufLoader)
    register_model_loader("strata_safetensors")(SafetensorsLoader)
    VocabParallelEmbedding.register_oot(HostEmbedding, name="VocabParallelEmbedding")
    ParallelLMHead.register_oot(SharedHead, name="ParallelLMHead")
    register_speculative_method(METHOD, DraftMethod)
    processor.register()
    window_graphs.apply(is_in_use)
    engine_ready.apply("meet_workers")
