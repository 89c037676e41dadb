"""A Hugging Face config from GGUF metadata, with the values that llama.cpp hard-codes and so never stores."""

import logging
from collections.abc import Callable
from typing import Any

from strata_vllm.errors import StrataError
from strata_vllm.formats.gguf.metadata import Metadata
from strata_vllm.formats.gguf.rope import factor_key, rope_config
from strata_vllm.formats.quoting import quote
from strata_vllm.models.common.ngram import ngram_config

logger = logging.getLogger(__name__)

Config = dict[str, Any]

MAX_LAYERS = 1024
DEFAULT_COMPRESS_RATIO = 4
DEFAULT_ATTENTION_INTERVAL = 4


class OtherModel(StrataError):
    """The file is sound, but of an architecture that Strata does not read."""


def read_architecture(metadata: Metadata) -> str:
    architecture = metadata.text("general.architecture")
    keys = metadata.under(architecture)
    if architecture not in _BUILDERS and "block_count" in keys and not keys.integer("expert_count", 0, least=0):
        raise OtherModel(
            f"{metadata.path} is a dense model ({quote(architecture)}), with no experts for Strata to place. "
            "Choose a mixture-of-experts model."
        )
    if architecture not in _BUILDERS:
        raise OtherModel(
            f"{metadata.path} has the unsupported architecture {quote(architecture)}. "
            f"Use a GGUF file of {', '.join(_BUILDERS)}, or the model's BF16 safetensors."
        )
    if any(key.startswith("prism.hadamard.") for key in metadata.values):
        raise StrataError(
            f"{metadata.path} has Hadamard-rotated weights (prism.hadamard.*), which Strata cannot undo. "
            "Use a file made by upstream llama.cpp."
        )
    return architecture


def build_config(architecture: str, metadata: Metadata, vocab_size: int, is_tied: bool) -> Config:
    keys = metadata.under(architecture)
    num_blocks = keys.integer("block_count", most=MAX_LAYERS)
    num_heads, num_kv_heads = _multiple_and_divisor(keys, "attention.head_count", "attention.head_count_kv")
    config = {
        "dtype": "bfloat16",
        "hidden_act": "silu",
        "vocab_size": vocab_size,
        "tie_word_embeddings": is_tied,
        "num_hidden_layers": num_blocks - keys.integer("nextn_predict_layers", 0, least=0, most=num_blocks - 1),
        "hidden_size": keys.integer("embedding_length"),
        "num_attention_heads": num_heads,
        "num_key_value_heads": num_kv_heads,
        "num_experts_per_tok": keys.per_layer("expert_used_count", most=keys.integer("expert_count")),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        **rope_config(keys),
    }
    return config | _BUILDERS[architecture](keys, config)


def _multiple_and_divisor(keys: Metadata, many_key: str, few_key: str) -> tuple[int, int]:
    many = keys.per_layer(many_key)
    few = keys.per_layer(few_key, many if few_key == "attention.head_count_kv" else None)
    if many % few:
        raise keys.invalid(few_key, f"a divisor of {many_key} ({many})")
    return many, few


def _require_head_size(keys: Metadata, size: int, *names: str) -> None:
    for name in names:
        if keys.integer(name, size) != size:
            raise keys.unsupported(name, f"needs it to be the size of a head, {size}, in this architecture")


def _granitemoe(keys: Metadata, common: Config) -> Config:
    if keys.integer("expert_shared_feed_forward_length", 0, least=0):
        raise StrataError(
            f"{keys.path} is a GraniteMoeShared model, which Strata does not read from GGUF. Use its BF16 safetensors."
        )
    if common["hidden_size"] % (2 * common["num_attention_heads"]):
        raise keys.invalid("attention.head_count", "a count that cuts embedding_length into heads of even size")
    head_size = common["hidden_size"] // common["num_attention_heads"]
    _require_head_size(keys, head_size, "attention.key_length", "attention.value_length", "rope.dimension_count")
    return {
        "architectures": ["GraniteMoeForCausalLM"],
        "model_type": "granitemoe",
        "num_local_experts": keys.integer("expert_count"),
        "intermediate_size": keys.per_layer("feed_forward_length"),
        "attention_multiplier": keys.number("attention.scale", 0.0, allow_zero=True) or head_size**-0.5,
        "embedding_multiplier": keys.number("embedding_scale", 0.0, allow_zero=True) or 1.0,
        "residual_multiplier": keys.number("residual_scale", 0.0, allow_zero=True) or 1.0,
        "logits_scaling": keys.number("logit_scale"),
    }


def _qwen(keys: Metadata, common: Config) -> Config:
    head_size = keys.integer("attention.key_length", common["hidden_size"] // common["num_attention_heads"] or None)
    _require_head_size(keys, head_size, "attention.value_length")
    return {
        "head_dim": head_size,
        "num_experts": keys.integer("expert_count"),
        "moe_intermediate_size": keys.per_layer("expert_feed_forward_length"),
        "norm_topk_prob": True,
    }


def _qwen3moe(keys: Metadata, common: Config) -> Config:
    config = _qwen(keys, common)
    _require_head_size(keys, config["head_dim"], "rope.dimension_count")
    return config | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "intermediate_size": keys.per_layer("feed_forward_length"),
    }


def _hybrid(keys: Metadata, common: Config) -> Config:
    config, num_layers = _qwen(keys, common), common["num_hidden_layers"]
    if common["rope_parameters"]["rope_type"] == "linear":
        raise keys.unsupported(factor_key(keys), "scales this architecture's positions only with YaRN")
    num_value_heads, num_key_heads = _multiple_and_divisor(keys, "ssm.time_step_rank", "ssm.group_count")
    value_width, _ = _multiple_and_divisor(keys, "ssm.inner_size", "ssm.time_step_rank")
    if "attention.recurrent_layers" in keys:
        is_linear = keys.array("attention.recurrent_layers", bool, keys.integer("block_count"))[:num_layers]
    else:
        interval = keys.integer("full_attention_interval", DEFAULT_ATTENTION_INTERVAL)
        is_linear = [(layer + 1) % interval > 0 for layer in range(num_layers)]
    rotary_dim = keys.integer("rope.dimension_count", most=config["head_dim"])
    sections = keys.array("rope.dimension_sections", int, 4)[:3]
    if min(sections) < 0 or 2 * sum(sections) != rotary_dim:
        raise keys.invalid("rope.dimension_sections", f"a split of half of rope.dimension_count ({rotary_dim})")
    rope = {"partial_rotary_factor": rotary_dim / config["head_dim"], "mrope_section": sections}
    return config | {
        # For qwen4exp, each transformers release renames "full_attention" to its own term for QSA.
        "layer_types": ["linear_attention" if linear else "full_attention" for linear in is_linear],
        "mtp_num_hidden_layers": keys.integer("block_count") - num_layers,
        "shared_expert_intermediate_size": keys.integer("expert_shared_feed_forward_length"),
        "linear_conv_kernel_dim": keys.integer("ssm.conv_kernel"),
        "linear_key_head_dim": keys.integer("ssm.state_size"),
        "linear_value_head_dim": value_width // num_value_heads,
        "linear_num_key_heads": num_key_heads,
        "linear_num_value_heads": num_value_heads,
        "mamba_ssm_dtype": "float32",
        "rope_parameters": common["rope_parameters"] | rope | {"mrope_interleaved": True},
    }


def _qwen35moe(keys: Metadata, common: Config) -> Config:
    return _hybrid(keys, common) | {"architectures": ["Qwen3_5MoeForCausalLM"], "model_type": "qwen3_5_moe_text"}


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


def _qwen4exp(keys: Metadata, common: Config) -> Config:
    config = _hybrid(keys, common)
    ratio = _compress_ratio(keys, config["layer_types"])
    if (budget := keys.integer("attention.indexer.top_k")) % ratio:
        raise keys.invalid("attention.indexer.top_k", f"a multiple of the compress ratio ({ratio})")
    return config | {
        "architectures": ["Qwen4ExpForCausalLM"],
        "model_type": "qwen4_exp_text",
        "output_gate_type": "sigmoid",  # vLLM's default, silu, would run without complaint
        "mtp_use_dedicated_embeddings": False,
        "hc_count": keys.integer("hyper_connection.count", least=2),
        "hc_lowrank": keys.integer("hyper_connection.low_rank"),
        "indexer_n_heads": keys.integer("attention.indexer.head_count"),
        "indexer_kv_heads": 1,
        "indexer_head_dim": keys.integer("attention.indexer.key_length", least=keys.integer("rope.dimension_count")),
        "indexer_budget": budget,
        "indexer_compress_ratio": ratio,
        **ngram_config(keys, config["layer_types"], common["vocab_size"]),
    }


_BUILDERS: dict[str, Callable[[Metadata, Config], Config]] = {
    "qwen4exp": _qwen4exp,
    "qwen35moe": _qwen35moe,
    "qwen3moe": _qwen3moe,
    "granitemoe": _granitemoe,
}
