"""GLM-5.3-Flash: most layers have Kimi Delta Attention, and the others latent attention over picked pools of tokens."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from strata_kernels.pooled.layout import LEAST_BLOCK, Parts, Ring, Rows, lay_out
from strata_vllm.formats.gguf.metadata import Metadata
from strata_vllm.formats.gguf.weights import Weight
from strata_vllm.formats.hf_config import Config
from strata_vllm.models.common.pooled import (
    HIDDEN_MULTIPLE,
    MOST_INDEX_HEADS,
    NUM_STREAMS,
    WIDTHS,
    PooledFamily,
    one_of,
    read_shared_fields,
    take_mixer,
)
from strata_vllm.models.common.scope import Scope
from strata_vllm.models.glm4moe import Glm4Moe, take_mlp

if TYPE_CHECKING:
    import torch

POOL_SIZES = (2, 4, 8, 16, 32, 64)
_LINEAR = "linear_attention"


class Glm5Next(PooledFamily):
    architecture = "glm5-next"
    model_types = ("glm5_next", "glm5_next_text")
    classes = ("Glm5NextForConditionalGeneration",)
    parsers = Glm4Moe.parsers
    splittings = {"glm5": Glm4Moe.splittings["glm4"]}
    unfollowed = {
        **Glm4Moe.unfollowed,
        "rope.dimension_count": ((0,), "gives this architecture's attention no positions"),
        "attention.indexer.kpool_select_tail": ((True,), "always attends to the tokens that fill no pool yet"),
    }

    def page_parts(self, config: Config, layer: int = 0) -> Parts:
        size, pool = config["index_head_dim"], config["index_kpool"]
        return {"latents": Rows(config["kv_lora_rank"]), "keys": Rows(size, pool), "members": Ring(2 * size, pool - 1)}

    def cache_sizes(self, config: Config, layer: int) -> dict[str, int]:
        if config["layer_types"][layer] != _LINEAR:
            return {"kv_values": lay_out(self.page_parts(config), LEAST_BLOCK)[1]}
        linear = config["linear_attn_config"]
        return {"state_bytes": 4 * linear["num_heads"] * linear["head_dim"] ** 2}

    def unfollowed_fields(self, config: Config) -> Iterator[str]:
        yield from super().unfollowed_fields(config)
        num_layers, linear = config["num_hidden_layers"], config.get("linear_attn_config")
        if len(kinds := config.get("layer_types") or ()) != num_layers or not 0 < kinds.count(_LINEAR) < num_layers:
            yield "layer_types"
        if (
            not isinstance(linear, dict)
            or type(linear.get("num_heads")) is not int
            or linear.get("head_dim") not in WIDTHS[1:3]
        ):
            yield "linear_attn_config"
        if config["hidden_size"] % HIDDEN_MULTIPLE:
            yield "hidden_size"
        allowed: dict[str, Collection[object]] = {
            "kv_lora_rank": WIDTHS,
            "index_head_dim": WIDTHS[:3],
            "index_n_heads": range(1, MOST_INDEX_HEADS + 1),
            "index_kpool": POOL_SIZES,
            "index_kpool_always_select_tail": (None, True),
            "indexer_types": (None, ["full"] * num_layers),  # vLLM would not share an index between layers
            "qk_rope_head_dim": (None, 0),
            "hc_mult": (None, NUM_STREAMS),
            "attention_bias": (None, False),
            "mhc": (True,),
        }
        yield from (key for key, values in allowed.items() if config.get(key) not in values)

    def patch_vllm(self, has_gpu: bool) -> None:
        """Its attention needs FlashInfer and DeepGEMM, which only RTX 50 cards run, and its streams TileLang."""
        from strata_patches import glm5_stages, kda_tiles
        from strata_patches.model_parts import skip_warm_up, substitute
        from strata_vllm.models.modules import streams
        from strata_vllm.models.modules.latent_attention import LatentAttention

        model = substitute(
            "vllm.models.glm5next.common.model",
            Glm5NextMLAAttention=partial(LatentAttention, self.page_parts),
            MHCPreOp=lambda: streams.read,
            MHCPostOp=lambda: streams.write_back,
            MHCFusedPostPreOp=lambda: streams.write_then_read,
            mega_mhc_supported=lambda *sizes: False,
            specialized_decode_config=lambda config: None,
        )
        # The other back end would keep memory for the longest chunk.
        substitute("vllm.models.glm5next.common.kda", _resolve_kda_prefill_backend=lambda *form: "triton")
        text_only, whole = model.Glm5NextForCausalLM, model.Glm5NextForConditionalGeneration
        text_only.packed_modules_mapping = whole.packed_modules_mapping
        skip_warm_up(model.Glm5NextModel)
        glm5_stages.apply()
        kda_tiles.apply()
        if not has_gpu:
            from strata_patches import cpu_kda

            cpu_kda.apply()

    def read_config(self, keys: Metadata, common: Config, tensors: Collection[str]) -> Config:
        config, num_layers, heads = (
            read_shared_fields(keys, common),
            common["num_hidden_layers"],
            common["num_attention_heads"],
        )
        kv_heads = keys.array("attention.head_count_kv", int, keys.integer("block_count"))[:num_layers]
        if all(kv_heads) or not any(kv_heads):
            raise keys.unsupported("attention.head_count_kv", "needs layers of both kinds of attention")
        if "attention.indexer.types" in keys and not all(keys.array("attention.indexer.types", bool)):
            raise keys.unsupported("attention.indexer.types", "needs an index in every layer, as vLLM does")
        if config["index_topk"] % (pool := one_of(keys, "attention.indexer.kpool", POOL_SIZES)):
            raise keys.invalid("attention.indexer.top_k", f"a multiple of the pool's size ({pool})")
        if (
            type(bound := keys.values.get(f"{keys.prefix}kda.gate_lower_bound")) is not float
            or not -math.inf < bound < 0
        ):
            raise keys.invalid("kda.gate_lower_bound", "a negative number")
        num_dense = keys.integer("leading_dense_block_count", 0, least=0, most=num_layers - 1)
        return config | {
            "architectures": ["Glm5NextForCausalLM"],
            "model_type": "glm5_next_text",
            "pad_token_id": None,
            "rope_parameters": None,
            "num_key_value_heads": heads,
            "layer_types": ["full_attention" if count else _LINEAR for count in kv_heads],
            "linear_attn_config": {
                "num_heads": heads,
                "head_dim": one_of(keys, "kda.head_dim", WIDTHS[1:3]),
                "short_conv_kernel_size": keys.integer("ssm.conv_kernel", least=2, most=4),
                "gate_lower_bound": bound,
            },
            "kv_lora_rank": one_of(keys, "attention.kv_lora_rank", WIDTHS),
            "qk_nope_head_dim": keys.integer("attention.key_length_mla"),
            "v_head_dim": keys.integer("attention.value_length_mla"),
            "index_kpool": pool,
            "first_k_dense_replace": num_dense,
            "mlp_layer_types": ["dense"] * num_dense + ["sparse"] * (num_layers - num_dense),
            "intermediate_size": keys.per_layer("feed_forward_length"),
            "scoring_func": "sigmoid",
            "moe_router_dtype": "float32",
            "mla_use_nope": True,
            "mhc": True,
        }

    def take_layer(self, layer: Scope, index: int) -> None:
        layer.layer_norms("ffn_norm")
        for name in ("hc_attn", "hc_ffn"):
            take_mixer(layer, name, name)
        (_delta_attention if layer.config["layer_types"][index] == _LINEAR else _attention)(layer.child("self_attn"))
        take_mlp(layer, index)


def _delta_attention(scope: Scope) -> None:
    hidden, linear = scope.config["hidden_size"], scope.config["linear_attn_config"]
    heads, size, taps = linear["num_heads"], linear["head_dim"], linear["short_conv_kernel_size"]
    wide = heads * size
    for name, part in zip(
        "qkv", scope.take_rows("attn_qkv", hidden, attn_q=wide, attn_k=wide, attn_v=wide), strict=True
    ):
        scope.matrix(f"{name}_proj", part)
        conv = scope.take(f"ssm_conv1d_{name}", wide, 1, taps)
        scope.add(f"{name}_conv1d", Weight(conv.shape, (conv,), is_float32=True))
    for gate in "fg":
        scope.linear(f"{gate}_a_proj", f"ssm_{gate}_a", size, hidden)
        scope.linear(f"{gate}_b_proj", f"ssm_{gate}_b", wide, size)
    scope.linear("b_proj", "ssm_beta", heads, hidden)
    scope.parameter("A_log", "ssm_a", heads, suffix="", restore=lambda values: (-values).log())
    scope.parameter("dt_bias", "ssm_dt", wide, suffix=".bias")
    scope.norm("o_norm", "ssm_norm", size)
    scope.linear("o_proj", "attn_output", hidden, wide)


def _attention(scope: Scope) -> None:
    config = scope.config
    hidden, heads, rank = config["hidden_size"], config["num_attention_heads"], config["kv_lora_rank"]
    query_rank, key_size, value_size = config["q_lora_rank"], config["qk_nope_head_dim"], config["v_head_dim"]
    scope.linear("q_a_proj", "attn_q_a", query_rank, hidden)
    scope.norm("q_a_layernorm", "attn_q_a_norm", query_rank)
    scope.linear("q_b_proj", "attn_q_b", heads * key_size, query_rank)
    scope.linear("kv_a_proj_with_mqa", "attn_kv_a_mqa", rank, hidden)
    scope.norm("kv_a_layernorm", "attn_kv_a_norm", rank)
    scope.linear("o_proj", "attn_output", hidden, heads * value_size)

    def join(values: torch.Tensor) -> torch.Tensor:
        """The converter parts each head's rows for keys from those for values, and transposes the first."""
        import torch

        keys, rest = values.split([heads * rank * key_size, heads * value_size * rank])
        return torch.cat([keys.view(heads, rank, key_size).mT, rest.view(heads, value_size, rank)], dim=1)

    halves = scope.take("attn_k_b", heads, rank, key_size), scope.take("attn_v_b", heads, value_size, rank)
    flat = tuple(replace(half, shape=(math.prod(half.shape),)) for half in halves)
    scope.add("kv_b_proj", Weight((heads * (key_size + value_size), rank), flat, restore=join))

    index, size = scope.child("indexer", "indexer"), config["index_head_dim"]
    index.linear("wq_b", ".attn_q_b", config["index_n_heads"] * size, query_rank)
    index.linear("wk", ".attn_k", size, hidden)
    index.linear("weights_proj", ".proj", config["index_n_heads"], hidden)
    index.norm("k_norm", ".k_norm", size)
    index.parameter("k_norm.bias", ".k_norm", size, suffix=".bias")
    index.parameter("index_kpool_compress_gate", "_compressor_gate", size, hidden)
    index.parameter("index_kpool_compress_ape", "_compressor_ape", config["index_kpool"], size)


FAMILY = Glm5Next()
