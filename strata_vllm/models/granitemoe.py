"""Granite 3's mixtures of experts."""

from collections.abc import Collection

from strata_vllm.errors import StrataError
from strata_vllm.formats.gguf.metadata import Metadata
from strata_vllm.formats.gguf.tokenizer import Splitting
from strata_vllm.formats.hf_config import Config, layer_type, read_size
from strata_vllm.models.common.family import GgufFamily
from strata_vllm.models.common.gguf_config import require_head_size
from strata_vllm.models.common.scope import Scope
from strata_vllm.spec.model import Parsers


class GraniteMoe(GgufFamily):
    architecture = "granitemoe"
    model_types = ("granitemoe", "granitemoeshared", "granitemoehybrid")
    classes = ("GraniteMoeForCausalLM", "GraniteMoeSharedForCausalLM", "GraniteMoeHybridForCausalLM")
    width_key = "intermediate_size"
    parsers = Parsers(tools="granite")
    splittings = {
        "refact": Splitting(),  # the converter's label. llama.cpp isolates digits for it, but granite itself does not.
        "starcoder": Splitting(r"\p{N}", keeps_gpt2_pattern=True),
        "gpt-2": Splitting(),
    }
    unfollowed = {"rope.scaling.finetuned": ((True,), "cannot switch its rotary embeddings off")}

    def cache_sizes(self, config: Config, layer: int) -> dict[str, int]:
        if layer_type(config, layer) not in ("mamba", "linear_attention"):
            return {}
        channels = read_size(config, "mamba_expand", 2) * config["hidden_size"]
        return {
            "state_bytes": 4
            * channels
            * (read_size(config, "mamba_d_state", 256) + read_size(config, "mamba_d_conv", 4))
        }

    def needs_floats(self, matrix: str, config: Config) -> bool:
        return ".mamba." in matrix

    def read_config(self, keys: Metadata, common: Config, tensors: Collection[str]) -> Config:
        if keys.integer("expert_shared_feed_forward_length", 0, least=0):
            raise StrataError(
                f"{keys.path} is a GraniteMoeShared model, which Strata does not read from GGUF. "
                "Use its BF16 safetensors."
            )
        if common["hidden_size"] % (2 * common["num_attention_heads"]):
            raise keys.invalid("attention.head_count", "a count that cuts embedding_length into heads of even size")
        head_size = common["hidden_size"] // common["num_attention_heads"]
        require_head_size(keys, head_size, "attention.key_length", "attention.value_length", "rope.dimension_count")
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

    def take_layer(self, layer: Scope, index: int) -> None:
        layer.layer_norms("ffn_norm")
        layer.child("self_attn").attention(has_norms=False, interleaves=True)
        shape = layer.config["num_local_experts"], layer.config["hidden_size"]
        layer.linear("block_sparse_moe.router.layer", "ffn_gate_inp", *shape, is_packable=False)


FAMILY = GraniteMoe()
