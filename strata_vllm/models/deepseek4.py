"""DeepSeek-V4: a short window beside pools of 4 or 128 tokens, and first layers that route by a table of tokens."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial
from typing import TYPE_CHECKING, Any

from strata_kernels.pooled.layout import USUAL_BLOCK, Parts, Ring, Rows, lay_out
from strata_vllm.errors import StrataError
from strata_vllm.formats.gguf.header import DOWNLOAD_AGAIN
from strata_vllm.formats.gguf.metadata import Metadata
from strata_vllm.formats.gguf.rope import factor_key
from strata_vllm.formats.gguf.tokenizer import DIGITS_THEN_CJK, Splitting
from strata_vllm.formats.hf_config import Config
from strata_vllm.models.common.pooled import NUM_STREAMS, WIDTHS, PooledFamily, one_of, read_shared_fields, take_mixer
from strata_vllm.models.common.scope import Scope
from strata_vllm.spec.model import Parsers

if TYPE_CHECKING:
    import torch

ROOT_OF_SOFTPLUS = 4  # as expert_gating_func numbers it
INDEXED_RATIO, MOST_WINDOW = 4, 1024
_RATIOS = {"sliding_attention": 0, "compressed_sparse_attention": INDEXED_RATIO, "heavily_compressed_attention": 128}
_SPLITTING = Splitting(
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    first_patterns=DIGITS_THEN_CJK,
)


class Deepseek4(PooledFamily):
    architecture = "deepseek4"
    model_types = ("deepseek_v4",)
    refusals = dict.fromkeys(
        ("DeepseekV4ForCausalLM", "DeepseekV4ForConditionalGeneration"), "Its safetensors have a layout of their own"
    )
    parsers = Parsers(tools="deepseek_v4", reasoning=("deepseek_v4", "<think>"), must_be_told_of_thinking=True)
    splittings = {"deepseek-v3": _SPLITTING, "joyai-llm": _SPLITTING}
    unfollowed = {
        "expert_gating_func": ((ROOT_OF_SOFTPLUS,), "routes this architecture only by the root of a softplus"),
        "expert_weights_norm": ((True,), "always normalizes the weights of this architecture's experts"),
        "rope.scaling.attn_factor": ((1,), "does not scale this architecture's rotated values"),
    }

    def page_parts(self, config: Config, layer: int) -> Parts:
        size, ratio = config["head_dim"], _RATIOS[config["layer_types"][layer]]
        parts: dict[str, Rows | Ring] = {"window": Ring(size, config["sliding_window"] - 1)}
        if ratio == INDEXED_RATIO:  # a pool takes in two runs of tokens
            keys = Rows(config["index_head_dim"], ratio)
            return parts | {
                "pools": Rows(size, ratio),
                "keys": keys,
                "members": Ring(4 * (size + keys.width), 2 * ratio - 1),
            }
        return parts | ({"pools": Rows(size, ratio), "members": Ring(2 * size, ratio - 1)} if ratio else {})

    def cache_sizes(self, config: Config, layer: int) -> dict[str, int]:
        return {"kv_values": lay_out(self.page_parts(config, layer), USUAL_BLOCK)[1]}

    def fit_arguments(self, args: Any) -> None:
        super().fit_arguments(args)
        if args.tokenizer_mode == "auto":  # vLLM would write prompts with code of its own, and not the file's template
            args.tokenizer_mode = "hf"

    def patch_vllm(self, has_gpu: bool) -> None:
        """Its attention needs FlashInfer and DeepGEMM, which only RTX 50 cards run, and its streams TileLang."""
        from vllm.config import get_current_vllm_config
        from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

        from strata_patches.model_parts import skip_warm_up, substitute
        from strata_vllm.models.modules import streams
        from strata_vllm.models.modules.compressed_attention import CompressedAttention

        def packed_head(*sizes: int, prefix: str) -> ParallelLMHead:
            return ParallelLMHead(*sizes, quant_config=get_current_vllm_config().quant_config, prefix=prefix)

        model = substitute(
            "vllm.models.deepseek_v4.nvidia.model",
            _select_dsv4_attn_cls=lambda config: partial(CompressedAttention, self.page_parts),
            ParallelLMHead=packed_head,
            mhc_pre_tilelang=streams.read,
            mhc_pre_broadcast_tilelang=streams.spread_and_read,
            mhc_post_tilelang=streams.write_back,
            mhc_fused_post_pre_tilelang=streams.write_then_read,
            mhc_fused_post_pre_tilelang_reuse_residual=streams.write_then_read,
            hc_head_fused_kernel_tilelang=streams.join,
        )
        skip_warm_up(model.DeepseekV4Model)
        if not has_gpu:  # vLLM's class for the CPU needs its CPU build
            from strata_patches import cpu_softplus_router

            substitute("vllm.models.deepseek_v4", DeepseekV4ForCausalLM=model.DeepseekV4ForCausalLM)
            cpu_softplus_router.apply()

    def read_config(self, keys: Metadata, common: Config, tensors: Collection[str]) -> Config:
        num_layers, size = common["num_hidden_layers"], one_of(keys, "attention.key_length", WIDTHS)
        config, kinds = read_shared_fields(keys, common), {ratio: kind for kind, ratio in _RATIOS.items()}
        ratios = keys.array("attention.compress_ratios", int)[:num_layers]
        if len(ratios) < num_layers or not kinds.keys() >= set(ratios):
            raise keys.invalid("attention.compress_ratios", "0, 4 or 128 for each layer")
        if (rotary_dim := keys.integer("rope.dimension_count", most=min(size, config["index_head_dim"]))) % 2:
            raise keys.invalid("rope.dimension_count", "even")
        if common["rope_parameters"]["rope_type"] == "linear":
            raise keys.unsupported(factor_key(keys), "scales this architecture's positions only with YaRN")
        _, num_groups = keys.multiple_and_divisor("attention.head_count", "attention.output_group_count")
        num_hashed = keys.integer("hash_layer_count", least=0, most=num_layers)
        return config | {
            "architectures": ["DeepseekV4ForCausalLM"],
            "model_type": "deepseek_v4",
            "head_dim": size,
            "partial_rotary_factor": rotary_dim / size,
            "rope_theta": common["rope_parameters"]["rope_theta"],
            "compress_rope_theta": keys.number("attention.compress_rope_freq_base"),
            "sliding_window": keys.integer("attention.sliding_window", least=2, most=MOST_WINDOW),
            "layer_types": [kinds[ratio] for ratio in ratios],
            "mlp_layer_types": ["hash_moe"] * num_hashed + ["moe"] * (num_layers - num_hashed),
            "o_groups": num_groups,
            "o_lora_rank": keys.integer("attention.output_lora_rank"),
            "scoring_func": "sqrtsoftplus",
        }

    def take_layer(self, layer: Scope, index: int) -> None:
        config, ffn = layer.config, layer.child("ffn", "ffn_")
        hidden, num_experts = config["hidden_size"], config["n_routed_experts"]
        for name in ("attn", "ffn"):
            layer.norm(f"{name}_norm", f"{name}_norm", hidden)
            take_mixer(layer, f"hc_{name}", f"hc_{name}")
        _attention(layer.child("attn"), _RATIOS[config["layer_types"][index]])
        ffn.linear("gate", "gate_inp", num_experts, hidden, is_packable=False)
        if config["mlp_layer_types"][index] == "hash_moe":
            shape, check = (config["vocab_size"], config["num_experts_per_tok"]), partial(_checked, index, num_experts)
            ffn.parameter("gate.tid2eid", "gate_tid2eid", *shape, restore=check)
        else:
            layer.parameter("ffn.gate.e_score_correction_bias", "exp_probs_b", num_experts, suffix=".bias")
        layer.inventory.take_prefixed((f"{layer.gguf_prefix}exp_probs_b_vl.",))  # only pictures are routed by it
        shared, width = ffn.child("shared_experts"), config["n_shared_experts"] * config["moe_intermediate_size"]
        shared.linear("w1", "gate_shexp", width, hidden)
        shared.linear("w3", "up_shexp", width, hidden)
        shared.linear("down_proj", "down_shexp", hidden, width)

    def take_last_norm(self, root: Scope) -> None:
        super().take_last_norm(root)
        take_mixer(root, "model.hc_head", "output_hc", NUM_STREAMS, 1)


def _attention(scope: Scope, ratio: int) -> None:
    config = scope.config
    hidden, heads, size, rank = (
        config[key] for key in ("hidden_size", "num_attention_heads", "head_dim", "q_lora_rank")
    )
    scope.linear("wq_a", "attn_q_a", rank, hidden)
    scope.norm("q_norm", "attn_q_a_norm", rank)
    scope.linear("wq_b", "attn_q_b", heads * size, rank)
    scope.linear("wkv", "attn_kv", size, hidden)
    scope.norm("kv_norm", "attn_kv_a_norm", size)
    scope.parameter("attn_sink", "attn_sinks", heads)
    groups = {f"attn_output_a.{group}": config["o_lora_rank"] for group in range(config["o_groups"])}
    for group, part in enumerate(scope.take_rows("attn_output_a", heads * size // len(groups), **groups)):
        scope.matrix(f"wo_a.{group}", part)
    scope.linear("wo_b", "attn_output_b", hidden, sum(groups.values()))
    if ratio:
        _compressor(scope.child("compressor", "attn_compressor_"), size, ratio)
    if ratio == INDEXED_RATIO:
        index = scope.child("indexer", "indexer")
        index.linear("wq_b", ".attn_q_b", config["index_n_heads"] * config["index_head_dim"], rank)
        index.linear("weights_proj", ".proj", config["index_n_heads"], hidden)
        _compressor(index.child("compressor", "_compressor_"), config["index_head_dim"], ratio)


def _compressor(scope: Scope, size: int, ratio: int) -> None:
    width = size * (2 if ratio == INDEXED_RATIO else 1)
    scope.linear("wkv", "kv", width, scope.config["hidden_size"])
    scope.linear("wgate", "gate", width, scope.config["hidden_size"])
    scope.parameter("ape", "ape", ratio, width)
    scope.norm("norm", "norm", size)


def _checked(layer: int, num_experts: int, table: torch.Tensor) -> torch.Tensor:
    """Kernels would read past the experts."""
    if not ((table >= 0) & (table < num_experts)).all():
        raise StrataError(f"blk.{layer}.ffn_gate_tid2eid.weight names experts that the model lacks. {DOWNLOAD_AGAIN}")
    return table


FAMILY = Deepseek4()
