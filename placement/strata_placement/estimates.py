"""A model's needs from its Hugging Face config, for the checks that run before anything can be measured."""

from collections.abc import Mapping
from typing import Any

from strata_placement.ledger import PromptCost
from strata_placement.sizes import MIB

Config = Mapping[str, Any]


def prompt_cost(config: Config, prefetch_bytes: int) -> PromptCost:
    """`prefetch_bytes` holds one layer's experts. Activations are 16-bit, and about a dozen copies are alive at once."""
    hidden = config["hidden_size"]
    streams, top_k = config.get("hc_count") or 1, config.get("num_experts_per_tok") or 8
    return PromptCost(prefetch_bytes + 192 * MIB, 2 * hidden * (8 * streams + top_k + 12))


def kv_values(config: Config) -> int:
    """What one attention layer keeps for each token."""
    if "kv_lora_rank" in config:  # latent attention
        return config["kv_lora_rank"] + config.get("qk_rope_head_dim", 0)
    num_heads = config.get("num_attention_heads") or 1
    head_dim = config.get("head_dim") or config["hidden_size"] // num_heads
    return 2 * (config.get("num_key_value_heads") or num_heads) * head_dim


def kv_value_bytes(kv_cache_dtype: str, model_value_bytes: int = 2) -> int:
    """`kv_cache_dtype` is as vLLM's flag takes it."""
    return 1 if kv_cache_dtype.startswith("fp8") else model_value_bytes


def index_bytes(config: Config) -> int:
    """What a sparse attention layer's indexer keeps for each token. It stays 16-bit."""
    return 2 * (config.get("indexer_head_dim") or 0) // (config.get("indexer_compress_ratio") or 1)


def state_bytes(config: Config) -> int:
    """One linear attention layer's recurrent state."""
    heads, key_dim = config.get("linear_num_value_heads", 0), config.get("linear_key_head_dim", 0)
    return 4 * heads * key_dim * config.get("linear_value_head_dim", 0)


def conversation_bytes(config: Config, num_tokens: int, bytes_per_value: int = 2) -> int:
    """One request's KV and recurrent state."""
    num_linear = (config.get("layer_types") or []).count("linear_attention")
    per_token = kv_values(config) * bytes_per_value + index_bytes(config)
    kv = (config["num_hidden_layers"] - num_linear) * per_token * num_tokens
    return kv + num_linear * state_bytes(config)


def conversations_bytes(config: Config, num_tokens: int, num_requests: int, bytes_per_value: int) -> int:
    """Enough for requests that share `num_tokens`, with vLLM's block rounding and its saved recurrent states."""
    state = conversation_bytes(config, 0)
    kv = conversation_bytes(config, num_tokens, bytes_per_value) - state
    return kv * 9 // 8 + 6 * num_requests * state + 32 * MIB
