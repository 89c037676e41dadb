"""A checkpoint's tensors, summed by layer for the planner."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

from strata_placement.model import Layer, Model, Weights
from strata_vllm.formats.gguf.experts import LayerExperts
from strata_vllm.formats.gguf.weights import Weight
from strata_vllm.formats.hf_config import num_experts
from strata_vllm.models.common import safetensors_model
from strata_vllm.models.common.checkpoint import Checkpoint

Part = tuple[str, Weights]  # under its Hugging Face name


def describe_model(checkpoint: Checkpoint) -> Model:
    """With the checkpoint's draft, if it has one."""
    config, parts = checkpoint.config, list(_parts(checkpoint))
    is_tied = config.get("tie_word_embeddings", not any("lm_head." in name for name, _ in parts))
    by_layer: dict[int, list[Part]] = defaultdict(list)
    embedding = head = Weights()
    for name, weights in parts:
        if safetensors_model.NOT_IN_VRAM.search(name):
            continue
        if match := safetensors_model.LAYER.search(name):
            by_layer[int(match[1])].append((name, weights))
        elif name.endswith("embed_tokens.weight"):
            embedding = weights
        elif not (is_tied and name.endswith("lm_head.weight")):
            head += weights
    return Model(
        name=checkpoint.path.name,
        config=config,
        num_experts=num_experts(config),
        layers=tuple(_layer(by_layer[index]) for index in range(config["num_hidden_layers"])),
        head=head + embedding if is_tied else head,
        embedding_bytes=embedding.num_bytes,
        is_tied=is_tied,
        draft=_layer(part for part in parts if part[0].startswith("mtp.")) if checkpoint.draft else None,
        num_draft_layers=checkpoint.draft.num_layers if checkpoint.draft else 1,
    )


def _layer(parts: Iterable[Part]) -> Layer:
    dense = experts = Weights()
    for name, weights in parts:
        if safetensors_model.EXPERT.search(name):
            experts += weights
        else:
            dense += weights
    return Layer(dense, experts)


def _parts(checkpoint: Checkpoint) -> Iterator[Part]:
    if not checkpoint.gguf:
        counts = safetensors_model.read_sizes(checkpoint.files)
        yield from ((name, Weights(2 * count, count)) for name, count in counts.items())  # loaded as 16-bit
        return
    yield from map(_dense_part, checkpoint.gguf.dense.items())
    yield from (_experts_part(f"model.layers.{index}", layer) for index, layer in checkpoint.gguf.experts.items())
    if checkpoint.draft and checkpoint.draft.gguf:
        yield from map(_dense_part, checkpoint.draft.gguf.dense.items())
        yield from (_experts_part("mtp.layers.0", layer) for layer in checkpoint.draft.gguf.layers)


def _dense_part(named: tuple[str, Weight]) -> Part:
    name, weight = named
    return name, Weights(weight.loaded_bytes, math.prod(weight.shape))


def _experts_part(layer_name: str, layer: LayerExperts) -> Part:
    count = sum(each.num_experts * each.rows * each.columns for each in (layer.gate, layer.up, layer.down))
    return f"{layer_name}.mlp.experts.weight", Weights(layer.num_bytes, count)
