"""Hugging Face's config of a text model, by the fields that most families share."""

import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from strata_vllm.errors import StrataError
from strata_vllm.formats.gguf.header import DOWNLOAD_AGAIN
from strata_vllm.formats.quoting import quote

Config = dict[str, Any]
Size = Annotated[int, Field(gt=0, lt=1 << 31)]

MAX_LAYERS = 1024
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


class Geometry(BaseModel):
    """The names are the config's. A default of 0 is for a part that the model lacks."""

    model_config = ConfigDict(strict=True, frozen=True)

    num_hidden_layers: Annotated[int, Field(gt=0, le=MAX_LAYERS)]
    hidden_size: Size
    num_experts: Annotated[Size, Field(validation_alias=AliasChoices(*EXPERT_COUNTS))]
    num_experts_per_tok: Size = Field(8, validation_alias=AliasChoices("num_experts_per_tok", "top_k_experts", "moe_k"))
    max_position_embeddings: Size | None = None
    num_attention_heads: Size = 1
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    kv_lora_rank: Size = 0
    qk_rope_head_dim: Size = 0
    layer_types: list[str] = []
    sliding_window: Any = None
    linear_num_value_heads: Size = 0
    linear_key_head_dim: Size = 0
    linear_value_head_dim: Size = 0
    first_k_dense_replace: Size = 0
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[int] = []

    @property
    def expert_layers(self) -> list[int]:
        layers = range(self.first_k_dense_replace, self.num_hidden_layers)
        return [i for i in layers if i not in self.mlp_only_layers and (i + 1) % self.decoder_sparse_step == 0]

    @property
    def kv_values(self) -> int:
        """What an attention layer keeps for each token."""
        if self.kv_lora_rank:  # latent attention
            return self.kv_lora_rank + self.qk_rope_head_dim
        head_size = self.head_dim or self.hidden_size // self.num_attention_heads
        return 2 * (self.num_key_value_heads or self.num_attention_heads) * head_size

    @property
    def state_bytes(self) -> int:
        """A linear attention layer's recurrent state."""
        return 4 * self.linear_num_value_heads * self.linear_key_head_dim * self.linear_value_head_dim

    def is_linear(self, layer: int) -> bool:
        return self.layer_types[layer : layer + 1] == ["linear_attention"]

    def window(self, layer: int) -> int:
        """The last tokens that the layer attends to, or 0 for all."""
        is_sliding = self.layer_types[layer : layer + 1] == ["sliding_attention"] and type(self.sliding_window) is int
        return max(0, min(self.sliding_window, 1 << 31)) if is_sliding else 0


def read_geometry(config: Config, place: object) -> Geometry:
    try:
        return Geometry.model_validate({key: value for key, value in config.items() if value})
    except ValidationError as error:
        fault = error.errors()[0]
        key = str(fault["loc"][0])
        must_be = "a list" if key in ("layer_types", "mlp_only_layers") else "a positive integer of a usual size"
        raise StrataError(
            f"{place}: {key} in config.json is {quote(config.get(key))}, but must be {must_be}. {DOWNLOAD_AGAIN}"
        ) from error


def read_size(config: Config, key: str, default: int) -> int:
    """For a field that only some families have."""
    if type(size := config.get(key) or default) is not int or not 0 < size < 1 << 31:
        raise StrataError(f"{key} in config.json is {quote(size)}, but must be a positive integer. {DOWNLOAD_AGAIN}")
    return size


def layer_type(config: Config, layer: int) -> str:
    return "".join((config.get("layer_types") or [])[layer : layer + 1])


def read_limit(config: Config, key: str, layer: int) -> float:
    """A clamp, which a config may give for each layer. 0 for none."""
    limit = config.get(key)
    if isinstance(limit, list):
        limit = limit[layer] if layer < len(limit) else None
    if not isinstance(limit := limit or 0, int | float) or not -1e30 < limit < 1e30:
        raise StrataError(f"{key} in config.json is {quote(config[key])}, but must be a number. {DOWNLOAD_AGAIN}")
    return max(float(limit), 0.0)


def longest_context(config: Config) -> int | None:
    """With the rope's scaling, which a config's own figure may or may not count."""
    rope, context = config.get("rope_parameters") or config.get("rope_scaling"), config.get("max_position_embeddings")
    if not (context and isinstance(rope, dict) and isinstance(factor := rope.get("factor"), int | float)):
        return context
    kind = rope.get("rope_type", rope.get("type"))
    if kind == "yarn":
        return max(context, int(factor * (rope.get("original_max_position_embeddings") or 0)))
    return int(factor * context) if kind in ("linear", "dynamic") else context


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise StrataError(f"Cannot read {path}: {error.strerror}. Give the folder of a whole model.") from error
    except (ValueError, RecursionError) as error:
        raise StrataError(f"{path} is not valid JSON. {DOWNLOAD_AGAIN}") from error
    if not isinstance(content, dict):
        raise StrataError(f"{path} is not a JSON object. {DOWNLOAD_AGAIN}")
    return content
