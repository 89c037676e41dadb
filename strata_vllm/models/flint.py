"""Flint: most layers attend to a short window, the others have no positions, and every head has a sink."""

from collections.abc import Collection, Iterator
from typing import Any

from strata_vllm.formats.gguf.metadata import Metadata
from strata_vllm.formats.gguf.tokenizer import DIGITS_THEN_CJK, Splitting
from strata_vllm.formats.hf_config import Config
from strata_vllm.models.common.family import GgufFamily
from strata_vllm.models.common.gguf_config import read_head_size, require_head_size
from strata_vllm.models.common.scope import Scope
from strata_vllm.models.glm4moe import SIGMOID

_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_WORDS_BY_CASE = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class Flint(GgufFamily):
    architecture = "flint"
    model_types = ("flint",)
    classes = ("FlintForCausalLM",)
    splittings = {
        "flint": Splitting(_WORDS_BY_CASE, first_patterns=DIGITS_THEN_CJK, stop_texts=("<|user|>", "<|observation|>"))
    }
    unfollowed = {
        "expert_gating_func": ((SIGMOID,), "routes this architecture only by a sigmoid"),
        "expert_weights_scale": ((0, 1), "does not scale this architecture's experts"),
    }

    def traits(self, config: Config) -> dict[str, Any]:
        return {"needs_bfloat16": True}  # its experts' activations overflow float16

    def unfollowed_fields(self, config: Config) -> Iterator[str]:
        """vLLM's class and transformers' would differ over them."""
        yield from super().unfollowed_fields(config)
        if len(kinds := config.get("layer_types") or ()) != config["num_hidden_layers"]:
            yield "layer_types"
        fixed = {
            "no_rope_layer_indices": [layer for layer, kind in enumerate(kinds) if kind != "sliding_attention"],
            "router_score_function": "sigmoid",
            "router_expert_bias": False,
            "use_sliding_window": True,
            "tie_word_embeddings": False,
        }
        yield from (key for key, value in fixed.items() if config.get(key) not in (None, value))

    def patch_vllm(self, has_gpu: bool) -> None:
        """vLLM's attention for it needs FlashInfer, and its norms a GPU. It would also load any GGUF in the folder."""
        from vllm.model_executor.layers.layernorm import RMSNorm

        from strata_patches.model_parts import substitute
        from strata_vllm.models.modules.sink_attention import SinkAttention, silu_and_mul

        attention = type("Attention", (SinkAttention,), {"flint_decode": False})
        parts = {"FlintAttention": attention, "RMSNorm": RMSNorm, "silu_and_mul": silu_and_mul}
        substitute("vllm.models.flint.model", **parts, find_gguf_file=lambda *place: None)

    def read_config(self, keys: Metadata, common: Config, tensors: Collection[str]) -> Config:
        head_size, num_layers = read_head_size(keys, common), common["num_hidden_layers"]
        require_head_size(keys, head_size, "rope.dimension_count")
        is_sliding = keys.array("attention.sliding_window_pattern", bool, num_layers)
        if keys.array("attention.rope_pattern", bool, num_layers) != is_sliding:
            raise keys.unsupported("attention.rope_pattern", "gives positions to this architecture's windows alone")
        return {
            "architectures": ["FlintForCausalLM"],
            "model_type": "flint",
            "tie_word_embeddings": False,  # so that a file with no head is refused
            "head_dim": head_size,
            "layer_types": ["sliding_attention" if each else "full_attention" for each in is_sliding],
            "no_rope_layer_indices": [layer for layer, each in enumerate(is_sliding) if not each],
            "sliding_window": keys.integer("attention.sliding_window"),
            "mlp_only_layers": [*range(keys.integer("leading_dense_block_count", least=0, most=num_layers - 1))],
            "intermediate_size": keys.per_layer("feed_forward_length"),
            "num_experts": keys.integer("expert_count"),
            "moe_intermediate_size": keys.per_layer("expert_feed_forward_length"),
            "shared_expert_intermediate_size": keys.integer("expert_shared_feed_forward_length"),
            "norm_topk_prob": keys.flag("expert_weights_norm"),
            "router_score_function": "sigmoid",
        }

    def take_layer(self, layer: Scope, index: int) -> None:
        config, attention, mlp = layer.config, layer.child("self_attn"), layer.child("mlp", "ffn_")
        layer.layer_norms("ffn_norm")
        attention.attention(has_norms=True)
        attention.parameter("softmax_offset", "attn_sinks", config["num_attention_heads"])
        if index in config["mlp_only_layers"]:
            mlp.mlp(config["intermediate_size"])
            return
        mlp.linear("gate", "gate_inp", config["num_experts"], config["hidden_size"], is_packable=False)
        mlp.child("shared_expert").mlp(config["shared_expert_intermediate_size"], "_shexp")


FAMILY = Flint()
