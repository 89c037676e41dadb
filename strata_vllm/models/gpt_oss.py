"""gpt-oss: experts with biases and a clamp, attention with sinks, and a sliding window in every other layer."""

import math
from collections.abc import Collection, Iterator
from typing import Any

from strata_kernels.experts.gating import Activation
from strata_vllm.formats.gguf.metadata import Metadata
from strata_vllm.formats.gguf.tokenizer import Splitting
from strata_vllm.formats.gguf.weights import Weight
from strata_vllm.formats.hf_config import Config
from strata_vllm.models.common.family import GgufFamily
from strata_vllm.models.common.gguf_config import read_head_size, require_head_size
from strata_vllm.models.common.scope import Scope
from strata_vllm.spec.model import Parsers

ACTIVATION, NORM_EPSILON = Activation(limit=7.0, slope=1.702, offset=1.0), 1e-5  # vLLM reads neither from a config

_OPENER, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_O200K = (
    f"{_OPENER}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_OPENER}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _layer_types(num_layers: int) -> list[str]:
    return ["full_attention" if layer % 2 else "sliding_attention" for layer in range(num_layers)]


class GptOss(GgufFamily):
    architecture = "gpt-oss"
    model_types = ("gpt_oss",)
    classes = ("GptOssForCausalLM",)
    width_key = "intermediate_size"
    has_expert_biases = interleaves_experts = True
    good_formats = "MXFP4 or BF16 safetensors, or a GGUF quant of it"
    quantization_for_vllm = {"quant_method": "strata"}  # its loader reads the method of even a config that is None
    # vLLM renders and reads this model's chats with the Harmony library, whatever its template is.
    parsers = Parsers(
        tools="openai",
        reasoning=("openai_gptoss", ""),
        efforts=(("none", "low"), ("minimal", "low"), ("xhigh", "high"), ("max", "high")),
    )
    splittings = {"gpt-4o": Splitting(_O200K, prefers_whole_words=True)}
    unfollowed = {
        "attention.sliding_window_pattern": ((2,), "gives every other layer of this architecture a window"),
        "rope.scaling.attn_factor": ((1,), "cannot scale this architecture's attention"),
        "rope.scaling.yarn_attn_factor": ((), "cannot scale this architecture's attention"),
    }

    def traits(self, config: Config) -> dict[str, Any]:
        return {"needs_bfloat16": True}  # it was trained in that, and nothing bounds its residual to float16's range

    def activation(self, config: Config, layer: int) -> Activation:
        return ACTIVATION

    def unfollowed_fields(self, config: Config) -> Iterator[str]:
        fixed = {
            "swiglu_limit": ACTIVATION.limit,
            "rms_norm_eps": NORM_EPSILON,
            "attention_bias": True,
            "tie_word_embeddings": False,
            "layer_types": _layer_types(config["num_hidden_layers"]),
        }
        yield from (key for key, value in fixed.items() if config.get(key) not in (None, value))
        key = "rope_parameters" if config.get("rope_parameters") else "rope_scaling"
        if not isinstance(rope := config.get(key), dict) or rope.get("rope_type", rope.get("type")) != "yarn":
            yield key

    def read_config(self, keys: Metadata, common: Config, tensors: Collection[str]) -> Config:
        head_size, rope = read_head_size(keys, common), common["rope_parameters"]
        require_head_size(keys, head_size, "rope.dimension_count")
        if rope["rope_type"] != "yarn":
            raise keys.unsupported("rope.scaling.type", "runs this architecture only with YaRN")
        if keys.number("rope.freq_base_swa", rope["rope_theta"]) != rope["rope_theta"]:
            raise keys.unsupported("rope.freq_base_swa", "rotates every layer of this architecture alike")
        if not math.isclose(common["rms_norm_eps"], NORM_EPSILON, rel_tol=1e-6):
            raise keys.unsupported("attention.layer_norm_rms_epsilon", f"has {NORM_EPSILON} for this architecture")
        return {
            "architectures": list(self.classes),
            "model_type": "gpt_oss",
            "head_dim": head_size,
            "attention_bias": True,
            "tie_word_embeddings": False,
            # The original model does not round the ends of YaRN's ramp. llama.cpp does, and has no key for it.
            "rope_parameters": {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False} | rope,
            "sliding_window": keys.integer("attention.sliding_window"),
            "layer_types": _layer_types(common["num_hidden_layers"]),
            "num_local_experts": keys.integer("expert_count"),
            "intermediate_size": keys.per_layer("expert_feed_forward_length"),
        }

    def take_layer(self, layer: Scope, index: int) -> None:
        config, attention, mlp = layer.config, layer.child("attn"), layer.child("mlp", "ffn_")
        hidden, num_heads = config["hidden_size"], config["num_attention_heads"]
        layer.layer_norms("post_attention_norm")
        attention.attention(has_norms=False)
        attention.bias("o_proj", "attn_output", hidden)
        attention.add("sinks", Weight((num_heads,), (attention.take("attn_sinks", num_heads),)), suffix="")
        mlp.linear("router", "gate_inp", config["num_local_experts"], hidden, is_packable=False)
        mlp.bias("router", "gate_inp", config["num_local_experts"])


FAMILY = GptOss()
