"""What is known of a model before any weight is read."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from strata_vllm.gguf import GgufModel
from strata_vllm.gguf.dense import EMBEDDING


@dataclass(frozen=True)
class Checkpoint:
    path: Path  # the first GGUF shard, or the folder of safetensors
    gguf: GgufModel | None
    config: dict[str, Any]  # Hugging Face's config of the text model
    expert_bytes: int  # routed experts
    dense_bytes: int  # the rest that sits in VRAM: not an untied embedding, the n-gram table, MTP or vision
    largest_layer_expert_bytes: int


def describe_gguf(model: GgufModel) -> Checkpoint:
    layer_bytes = [layer.num_bytes for layer in model.experts.values()]
    dense_bytes = sum(weight.loaded_bytes for weight in model.dense.values())
    if not model.config["tie_word_embeddings"]:
        dense_bytes -= model.dense[EMBEDDING].loaded_bytes
    return Checkpoint(model.paths[0], model, model.config, sum(layer_bytes), dense_bytes, max(layer_bytes))
