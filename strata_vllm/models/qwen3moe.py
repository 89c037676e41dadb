"""Qwen3's mixtures of experts."""

from collections.abc import Collection

from strata_vllm.formats.gguf.metadata import Metadata
from strata_vllm.formats.gguf.tokenizer import Splitting, word_pattern
from strata_vllm.formats.hf_config import Config
from strata_vllm.models.common.family import GgufFamily
from strata_vllm.models.common.gguf_config import read_head_size, require_head_size
from strata_vllm.models.common.scope import Scope


class Qwen3Moe(GgufFamily):
    architecture = "qwen3moe"
    model_types = ("qwen3_moe",)
    classes = ("Qwen3MoeForCausalLM",)
    splittings = {"qwen2": Splitting(word_pattern(), is_nfc=True)}

    def read_config(self, keys: Metadata, common: Config, tensors: Collection[str]) -> Config:
        config = read_sizes(keys, common)
        require_head_size(keys, config["head_dim"], "rope.dimension_count")
        return config | {
            "architectures": ["Qwen3MoeForCausalLM"],
            "model_type": "qwen3_moe",
            "intermediate_size": keys.per_layer("feed_forward_length"),
        }

    def take_layer(self, layer: Scope, index: int) -> None:
        layer.layer_norms("ffn_norm")
        layer.child("self_attn").attention(has_norms=True)
        take_mlp(layer.child("mlp", "ffn_"))


def read_sizes(keys: Metadata, common: Config) -> Config:
    return {
        "head_dim": read_head_size(keys, common),
        "num_experts": keys.integer("expert_count"),
        "moe_intermediate_size": keys.per_layer("expert_feed_forward_length"),
        "norm_topk_prob": True,
    }


def take_mlp(mlp: Scope) -> None:
    hidden = mlp.config["hidden_size"]
    mlp.linear("gate", "gate_inp", mlp.config["num_experts"], hidden, is_packable=False)
    if width := mlp.config.get("shared_expert_intermediate_size"):
        mlp.linear("shared_expert_gate", "gate_inp_shexp", 1, hidden, is_packable=False)
        mlp.child("shared_expert").mlp(width, "_shexp")


FAMILY = Qwen3Moe()
