"""A model, as far as placement cares: its config, and the sizes of its tensors."""

from dataclasses import dataclass
from typing import Any

from strata_placement.estimates import Config


@dataclass(frozen=True)
class Weights:
    """Bytes as loaded, and the weights in them: the first are moved and the second multiplied."""

    num_bytes: int = 0
    count: int = 0

    def __add__(self, other: "Weights") -> "Weights":
        return Weights(self.num_bytes + other.num_bytes, self.count + other.count)


@dataclass(frozen=True)
class Layer:
    dense: Weights
    experts: Weights  # all of its routed experts


@dataclass(frozen=True)
class Model:
    name: str
    config: dict[str, Any]  # Hugging Face's config of the text model
    num_experts: int  # in each layer that has any
    layers: tuple[Layer, ...]
    head: Weights  # with the last norm
    embedding_bytes: int
    is_tied: bool = False  # the embedding is then the head, in VRAM; otherwise it stays in RAM
    draft: Layer | None = None  # the MTP block, which shares the head and the embedding
    num_draft_layers: int = 1  # a block with more experts than the model's layers is held as several

    @property
    def top_k(self) -> int:
        return min(self.config.get("num_experts_per_tok") or 8, self.num_experts)


def longest_context(config: Config) -> int | None:
    """With the rope's scaling, which a config's own figure may or may not count."""
    rope, context = config.get("rope_parameters") or config.get("rope_scaling"), config.get("max_position_embeddings")
    if not (context and isinstance(rope, dict) and isinstance(factor := rope.get("factor"), int | float)):
        return context
    kind = rope.get("rope_type", rope.get("type"))
    if kind == "yarn":
        return max(context, int(factor * (rope.get("original_max_position_embeddings") or 0)))
    return int(factor * context) if kind in ("linear", "dynamic") else context


def needs_bfloat16(config: Config) -> bool:
    """vLLM runs other models in float16 where it must."""
    return bool(config.get("hc_count"))
