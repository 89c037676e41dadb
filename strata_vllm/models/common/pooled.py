"""What families share that attend to pools of tokens and mix four residual streams. Strata runs both itself."""

import os
from abc import abstractmethod
from typing import Any

from strata_kernels.pooled.layout import Parts
from strata_vllm.formats.gguf.metadata import Metadata
from strata_vllm.formats.hf_config import Config
from strata_vllm.models.common.family import GgufFamily
from strata_vllm.models.common.scope import Scope

NUM_STREAMS, NUM_MIXES = 4, 24
WIDTHS = (32, 64, 128, 256, 512)  # of a row that the kernels take
MOST_INDEX_HEADS, HIDDEN_MULTIPLE = 64, 128


class PooledFamily(GgufFamily):
    has_prompt_graphs = True

    def traits(self, config: Config) -> dict[str, Any]:
        return {"num_streams": NUM_STREAMS, "needs_bfloat16": True, "has_pooled_kv": True}

    def fit_arguments(self, args: Any) -> None:
        os.environ["VLLM_MLA_DISABLE"] = "1"  # or vLLM would size and schedule the cache for its own latent attention

    @abstractmethod
    def page_parts(self, config: Config, layer: int) -> Parts:
        """What that attention layer keeps in a block."""


def one_of(keys: Metadata, key: str, allowed: tuple[int, ...]) -> int:
    if (value := keys.integer(key)) not in allowed:
        raise keys.unsupported(key, f"has kernels only for {', '.join(map(str, allowed))}")
    return value


def read_shared_fields(keys: Metadata, common: Config) -> Config:
    """Of the streams, the index and the experts."""
    if common["hidden_size"] % HIDDEN_MULTIPLE:
        raise keys.unsupported("embedding_length", f"has kernels only for multiples of {HIDDEN_MULTIPLE}")
    limit = _limit(keys, "swiglu_clamp_exp", 0.0)
    if _limit(keys, "swiglu_clamp_shexp", limit) != limit:
        raise keys.unsupported("swiglu_clamp_shexp", "clamps shared and routed experts alike")
    return {
        "hc_mult": one_of(keys, "hyper_connection.count", (NUM_STREAMS,)),
        "hc_sinkhorn_iters": keys.integer("hyper_connection.sinkhorn_iterations", most=1000),
        "hc_eps": keys.number("hyper_connection.epsilon"),
        "q_lora_rank": keys.integer("attention.q_lora_rank"),
        "index_n_heads": keys.integer("attention.indexer.head_count", most=MOST_INDEX_HEADS),
        "index_head_dim": one_of(keys, "attention.indexer.key_length", WIDTHS[:3]),
        "index_topk": keys.integer("attention.indexer.top_k", most=1 << 16),
        "n_routed_experts": keys.integer("expert_count"),
        "n_shared_experts": keys.integer("expert_shared_count"),
        "moe_intermediate_size": keys.per_layer("expert_feed_forward_length"),
        "routed_scaling_factor": keys.number("expert_weights_scale", 0.0, allow_zero=True) or 1.0,
        "norm_topk_prob": keys.flag("expert_weights_norm", False),
        "topk_method": "noaux_tc",
        "swiglu_limit": limit,
        "num_nextn_predict_layers": 0,
        "tie_word_embeddings": False,  # so that a file with no head is refused
    }


def _limit(keys: Metadata, key: str, default: float) -> float:
    """It may be given for each layer. vLLM's classes take one, and no model without."""
    given = keys.values.get(keys.prefix + key)
    if type(given) is not list:
        return keys.number(key, default or None)
    if len(limits := set(keys.array(key, float))) != 1:
        raise keys.unsupported(key, "needs the same value in every layer")
    return Metadata(keys.path, {keys.prefix + key: limits.pop()}, keys.prefix).number(key)


def take_mixer(scope: Scope, name: str, source: str, num_mixes: int = NUM_MIXES, num_scales: int = 3) -> None:
    scope.parameter(f"{name}_fn", f"{source}_fn", num_mixes, NUM_STREAMS * scope.config["hidden_size"])
    scope.parameter(f"{name}_base", f"{source}_base", num_mixes)
    scope.parameter(f"{name}_scale", f"{source}_scale", num_scales)
