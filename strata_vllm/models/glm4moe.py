"""GLM-4.5 and 4.5-Air: dense layers come first, and the router has a bias."""

from collections.abc import Collection

from strata_vllm.formats.gguf.metadata import Metadata
from strata_vllm.formats.gguf.tokenizer import Splitting, word_pattern
from strata_vllm.formats.hf_config import Config
from strata_vllm.models.common.family import GgufFamily
from strata_vllm.models.common.gguf_config import read_head_size
from strata_vllm.models.common.scope import Scope
from strata_vllm.spec.model import Parsers

SIGMOID = 2  # as expert_gating_func numbers it. llama.cpp takes 0 for it too.


class Glm4Moe(GgufFamily):
    architecture = "glm4moe"
    model_types = ("glm4_moe",)
    classes = ("Glm4MoeForCausalLM",)
    parsers = Parsers(tools="glm47")
    splittings = {"glm4": Splitting(word_pattern(digits=r"\p{N}{1,3}"), prefers_whole_words=True)}
    unfollowed = {
        "expert_gating_func": ((0, SIGMOID), "routes this architecture only by a sigmoid"),
        "rope.dimension_sections": (([0, 0, 0, 0],), "reads only this architecture's text models"),
    }

    def read_config(self, keys: Metadata, common: Config, tensors: Collection[str]) -> Config:
        head_size, num_layers = read_head_size(keys, common), common["num_hidden_layers"]
        if (rotary_dim := keys.integer("rope.dimension_count", head_size, most=head_size)) % 2:
            raise keys.invalid("rope.dimension_count", "even")
        return {
            "architectures": ["Glm4MoeForCausalLM"],
            "model_type": "glm4_moe",
            "head_dim": head_size,
            "rope_parameters": common["rope_parameters"] | {"partial_rotary_factor": rotary_dim / head_size},
            "partial_rotary_factor": rotary_dim / head_size,
            "attention_bias": "blk.0.attn_q.bias" in tensors,
            "use_qk_norm": "blk.0.attn_q_norm.weight" in tensors,
            "first_k_dense_replace": keys.integer("leading_dense_block_count", 0, least=0, most=num_layers - 1),
            "intermediate_size": keys.per_layer("feed_forward_length"),
            "n_routed_experts": keys.integer("expert_count"),
            "n_shared_experts": keys.integer("expert_shared_count"),
            "moe_intermediate_size": keys.per_layer("expert_feed_forward_length"),
            "routed_scaling_factor": keys.number("expert_weights_scale", 0.0, allow_zero=True) or 1.0,
            "norm_topk_prob": keys.flag("expert_weights_norm", False),
            "n_group": 1,
            "topk_group": 1,
        }

    def take_layer(self, layer: Scope, index: int) -> None:
        layer.layer_norms("post_attention_norm")
        layer.child("self_attn").attention(has_norms=layer.config["use_qk_norm"])
        take_mlp(layer, index)


def take_mlp(layer: Scope, index: int) -> None:
    config, mlp = layer.config, layer.child("mlp", "ffn_")
    if index < config["first_k_dense_replace"]:
        mlp.mlp(config["intermediate_size"])
        return
    num_experts = config["n_routed_experts"]
    mlp.linear("gate", "gate_inp", num_experts, config["hidden_size"], is_packable=False, is_float32=True)
    layer.parameter("mlp.gate.e_score_correction_bias", "exp_probs_b", num_experts, suffix=".bias")
    mlp.child("shared_experts").mlp(config["n_shared_experts"] * config["moe_intermediate_size"], "_shexp")


FAMILY = Glm4Moe()
