"""A model's spec, from its config and the sizes of its tensors."""

import hashlib
import json
import re
from collections import defaultdict
from dataclasses import astuple
from pathlib import Path

from strata_placement.model import Layer, Weights
from strata_vllm.formats.hf_config import Config, longest_context, read_geometry
from strata_vllm.formats.safetensors import EXPERT, LAYER
from strata_vllm.models.common.family import Family
from strata_vllm.spec.model import ModelSpec

Sizes = dict[str, Weights]  # by Hugging Face's names

_NOT_IN_VRAM = re.compile(r"(?:^|\.)(?:mtp|visual|vision_\w+|audio_\w+|multi_modal_projector|ple_embedding)\.")


def sum_up(
    path: Path, family: Family, config: Config, sizes: Sizes, draft: Sizes | None, num_draft_layers: int
) -> ModelSpec:
    geometry = read_geometry(config, path)
    is_tied = config.get("tie_word_embeddings", not any("lm_head." in name for name in sizes))
    by_layer: dict[int, Sizes] = defaultdict(dict)
    embedding = head = Weights()
    for name, weights in sizes.items():
        if _NOT_IN_VRAM.search(name):
            continue
        if match := LAYER.search(name):  # some models number their MTP block as one more, which is never looked up
            by_layer[int(match[1])][name] = weights
        elif name.endswith(("embed_tokens.weight", "word_embeddings.weight")):
            embedding = weights
        elif not (is_tied and name.endswith("lm_head.weight")):
            head += weights

    def layer(parts: Sizes, is_linear: bool, window: int = 0) -> Layer:
        dense = sum((weights for name, weights in parts.items() if not EXPERT.search(name)), Weights())
        experts = sum((weights for name, weights in parts.items() if EXPERT.search(name)), Weights())
        if is_linear:
            return Layer(dense, experts, state_bytes=geometry.state_bytes)
        if window:
            return Layer(dense, experts, state_bytes=2 * window * geometry.kv_values, window_values=geometry.kv_values)
        return Layer(dense, experts, geometry.kv_values, family.index_bytes(config))

    layers = tuple(
        layer(by_layer[i], geometry.is_linear(i), geometry.window(i)) for i in range(geometry.num_hidden_layers)
    )
    sized = ((each, family.cache_sizes(config, index)) for index, each in enumerate(layers))
    layers = tuple(Layer(each.dense, each.experts, **own) if own else each for each, own in sized)
    described = json.dumps([config, [(astuple(each.dense), astuple(each.experts)) for each in layers]], sort_keys=True)
    return ModelSpec(
        name=path.name,
        identity=hashlib.sha256(described.encode()).hexdigest()[:16],
        hidden_size=geometry.hidden_size,
        num_experts=geometry.num_experts,
        top_k=min(geometry.num_experts_per_tok, geometry.num_experts),
        context=longest_context(config),
        layers=layers,
        head=head + embedding if is_tied else head,
        embedding_bytes=embedding.num_bytes,
        is_tied=is_tied,
        draft=layer(draft, is_linear=False) if draft else None,
        num_draft_layers=num_draft_layers,
        has_prompt_graphs=family.has_prompt_graphs,
        parsers=family.parsers,
        has_latent_attention=bool(geometry.kv_lora_rank) and not family.index_bytes(config),
        activations=tuple(family.activation(config, i) for i in range(geometry.num_hidden_layers + 1)),
        **family.traits(config),
    )
