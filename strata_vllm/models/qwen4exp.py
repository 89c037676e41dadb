"""Qwen3.8-Flash-Next: Qwen3.5 with hyper-connections, sparse attention and an n-gram table."""

import itertools
import logging
import re
from collections.abc import Collection
from typing import Any

from strata_vllm.errors import StrataError
from strata_vllm.formats.gguf.header import NGRAM_TABLE, FileTensor
from strata_vllm.formats.gguf.inventory import Inventory
from strata_vllm.formats.gguf.metadata import MAX_INTEGER, Metadata
from strata_vllm.formats.gguf.weights import Weight
from strata_vllm.formats.hf_config import Config
from strata_vllm.models.common.scope import Scope
from strata_vllm.models.qwen35moe import Qwen35Moe

logger = logging.getLogger(__name__)

DEFAULT_COMPRESS_RATIO = 4
ROW_MULTIPLE = 128
_TABLE_SHARD = re.compile(r"(.*\.ngram_embedding\.)shard_\d+\.weight")


class Qwen4Exp(Qwen35Moe):
    architecture = "qwen4exp"
    model_types = ("qwen4_exp", "qwen4_exp_text")
    classes = ("Qwen4ExpForCausalLM", "Qwen4ExpForConditionalGeneration")
    hyper_connection: str = "vllm.models.qwen4_exp.nvidia.hyperconnection:GatedResidual"
    published_draft = "Qwen3.8-Flash-Next", "unsloth/Qwen3.8-Flash-Next-GGUF"

    def traits(self, config: Config) -> dict[str, Any]:
        return {
            "num_streams": config.get("hc_count") or 1,
            "needs_bfloat16": True,
            "sparse_attention_group": _group(config) if config.get("indexer_budget") else None,
            "attended_tokens": config.get("indexer_budget") if config.get("indexer_n_heads") else None,
            "has_ngram_table": bool(config.get("ple_layer_ids")),
        }

    def index_bytes(self, config: Config) -> int:
        return 2 * (config.get("indexer_head_dim") or 0) // _group(config)

    def lacking_tensor(self, config: Config, names: Collection[str]) -> str | None:
        """vLLM takes the n-gram table for loaded once it has had any one of its shards."""
        tables = {match[1] for name in names if (match := _TABLE_SHARD.fullmatch(name))}
        num_shards = count if type(count := config.get("split_ngram_parts")) is int else 0
        shards = (f"{table}shard_{index}.weight" for table in tables for index in range(num_shards))
        return next((name for name in shards if name not in names), None)

    def patch_vllm(self, has_gpu: bool) -> None:
        if has_gpu:
            from strata_patches import before_hopper

            before_hopper.apply(self.hyper_connection.partition(":")[0])
        else:
            from strata_patches import cpu_sparse_attention

            cpu_sparse_attention.apply()

    def read_config(self, keys: Metadata, common: Config, tensors: Collection[str]) -> Config:
        config = super().read_config(keys, common, tensors)
        ratio = _compress_ratio(keys, config["layer_types"])
        if (budget := keys.integer("attention.indexer.top_k")) % ratio:
            raise keys.invalid("attention.indexer.top_k", f"a multiple of the compress ratio ({ratio})")
        rotary_dim = keys.integer("rope.dimension_count")
        return config | {
            "architectures": ["Qwen4ExpForCausalLM"],
            "model_type": "qwen4_exp_text",
            "output_gate_type": "sigmoid",  # vLLM's default, silu, would run without complaint
            "mtp_use_dedicated_embeddings": False,
            "hc_count": keys.integer("hyper_connection.count", least=2),
            "hc_lowrank": keys.integer("hyper_connection.low_rank"),
            "indexer_n_heads": keys.integer("attention.indexer.head_count"),
            "indexer_kv_heads": 1,
            "indexer_head_dim": keys.integer("attention.indexer.key_length", least=rotary_dim),
            "indexer_budget": budget,
            "indexer_compress_ratio": ratio,
            **_table_config(keys, config["layer_types"], common["vocab_size"]),
        }

    def take_layer(self, layer: Scope, index: int) -> None:
        super().take_layer(layer, index)
        if index + 1 in layer.config["ple_layer_ids"]:
            _ple(layer.child("ple", "ple_"))

    def take_last_norm(self, root: Scope) -> None:
        _hyper_connection(root.child("model.hyper_connection_mixer", "output_hc_"), injects=False)

    def take_table(self, inventory: Inventory, keys: Metadata) -> tuple[FileTensor | None, dict[str, list[int]]]:
        if "ple.layers" not in keys:
            return None, {}
        constants, rows = _hash_constants(keys), sum(_head_sizes(keys))
        if NGRAM_TABLE not in inventory:
            raise StrataError(
                f"{keys.path} lacks the n-gram table, {NGRAM_TABLE}. Strata does not join the outputs of --no-ple and "
                "--ple-only: convert the model without these options."
            )
        shape = rows + -rows % ROW_MULTIPLE, keys.integer("embedding_length_per_layer_input")
        return inventory.take(NGRAM_TABLE, shape), constants

    def _take_norms(self, layer: Scope) -> None:
        _hyper_connection(layer.child("attn_hyper_connection", "hc_attn_"), injects=True)
        _hyper_connection(layer.child("mlp_hyper_connection", "hc_ffn_"), injects=True)

    def _take_attention(self, attention: Scope) -> None:
        super()._take_attention(attention)
        _indexer(attention.child("indexer", "indexer."))

    def _take_draft_ends(self, ends: Scope, hidden: int) -> None:
        ends.norm("pre_fc_norm_hidden", "hnorm", hidden * ends.config["hc_count"])
        joined = ends.take("eh_proj", hidden, 2 * hidden)
        ends.add("fc_embedding", Weight((hidden, hidden), (joined,), restore=lambda values: values[:, :hidden]))
        ends.add("fc_hidden", Weight((hidden, hidden), (joined,), restore=lambda values: values[:, hidden:]))
        _hyper_connection(ends.child("hyper_connection_mixer", "hc_head_"), injects=False)


def _group(config: Config) -> int:
    return config.get("indexer_compress_ratio") or 1


def _compress_ratio(keys: Metadata, layer_types: list[str]) -> int:
    key = "attention.compress_ratios"
    is_single = type(keys.values.get(keys.prefix + key)) is int
    ratios = [keys.integer(key, least=0)] * len(layer_types) if is_single else keys.array(key, int)
    if max(ratios, default=0) <= 0:  # the converter writes zeros when transformers has renamed the type of layer
        logger.warning("%s gives no %s; assuming %d.", keys.path, key, DEFAULT_COMPRESS_RATIO)
        return DEFAULT_COMPRESS_RATIO
    own = {ratio for ratio, kind in zip(ratios, layer_types, strict=False) if kind == "full_attention"}
    if own not in ({max(ratios)}, {0}):  # with those zeros, an MTP block's ratio is still right
        raise keys.unsupported(key, "needs the same ratio in every attention layer")
    return max(ratios)


def _table_config(keys: Metadata, layer_types: list[str], vocab_size: int) -> dict[str, Any]:
    if "ple.layers" not in keys:
        return {"ple_layer_ids": []}
    (layer,) = keys.array("ple.layers", int, 1)
    if not 0 <= layer < len(layer_types) or layer_types[layer] != "linear_attention":
        raise keys.invalid("ple.layers", "a linear-attention layer")
    sizes = _head_sizes(keys)
    config = {
        "ple_layer_ids": [layer + 1],
        "ngram_size": keys.integer("ple.ngram_size"),
        "heads_per_ngram": keys.integer("ple.heads_per_ngram"),
        "ple_conv_kernel_size": keys.integer("ple.conv_kernel"),
        "ple_embed_dim": keys.integer("embedding_length_per_layer_input") * len(sizes),
        "ngram_vocab_size_base": sizes[0],  # the sizes are the primes from the base up
        "make_ngram_vocab_size_divisible_by": ROW_MULTIPLE,
        "split_ngram_parts": 128,
        # The hash starts afresh at this token. It is not the token that ends a chat turn.
        "eos_token_id": keys.integer("ple.eos_token_id", least=0, most=vocab_size - 1),
    }
    if "ple.image_token_id" in keys:
        config["image_token_id"] = keys.integer("ple.image_token_id", least=0)
    return config


def _hash_constants(keys: Metadata) -> dict[str, list[int]]:
    """The hash's constants. They need all 64 bits, so they must never pass through floats."""
    sizes = _head_sizes(keys)
    offsets = [0, *itertools.accumulate(sizes[:-1])]
    if keys.array("ple.head_offsets", int) != offsets:
        raise keys.invalid("ple.head_offsets", "the running sums of ple.head_vocab_sizes")
    multipliers = keys.array("ple.layer_multipliers", int, keys.integer("ple.ngram_size"))
    if not all(0 <= multiplier < 1 << 63 for multiplier in multipliers):
        raise keys.invalid("ple.layer_multipliers", "integers of at most 63 bits")
    prefix = f"model.layers.{keys.array('ple.layers', int)[0]}.ple.ple_embedding."
    buffers = {"layer_multipliers": multipliers, "ngram_heads_offsets": offsets, "ngram_heads_vocab_sizes": sizes}
    return {prefix + name: values for name, values in buffers.items()}


def _head_sizes(keys: Metadata) -> list[int]:
    num_heads = (keys.integer("ple.ngram_size", least=2) - 1) * keys.integer("ple.heads_per_ngram")
    sizes = keys.array("ple.head_vocab_sizes", int, num_heads)
    if not all(0 < size <= MAX_INTEGER for size in sizes):
        raise keys.invalid("ple.head_vocab_sizes", f"sizes from 1 to {MAX_INTEGER:,}")
    return sizes


def _indexer(scope: Scope) -> None:
    hidden, heads, size = (scope.config[key] for key in ("hidden_size", "indexer_n_heads", "indexer_head_dim"))
    scope.matrix("index_qk_proj", scope.take("q_proj", heads * size, hidden), scope.take("k_proj", size, hidden))
    scope.norm("q_layernorm", "q_norm", size)
    scope.norm("k_layernorm", "k_norm", size)


def _hyper_connection(scope: Scope, injects: bool) -> None:
    streams, rank = scope.config["hc_count"], scope.config["hc_lowrank"]
    wide = streams * scope.config["hidden_size"]
    scope.norm("hc_norm", "norm", wide)
    if injects:
        down, inject = scope.take_rows("down_inject", wide, down=rank, inject=streams)
        scope.matrix("block_inject_weight", inject)
    else:
        down = scope.take("down", rank, wide)
    scope.matrix("input_mix_weight_down", down)
    scope.linear("input_mix_weight_up", "up", wide, rank)


def _ple(scope: Scope) -> None:
    hidden, embed_dim = scope.config["hidden_size"], scope.config["ple_embed_dim"]
    wide = scope.config["hc_count"] * hidden
    scope.linear("key_proj", "key", wide, embed_dim)
    scope.linear("value_proj", "value", hidden, embed_dim)
    for name in ("norm_key", "norm_query", "norm_conv"):
        scope.norm(name, name, wide)
    scope.conv("conv1d", "conv1d", wide, scope.config["ple_conv_kernel_size"])


FAMILY = Qwen4Exp()
