"""A GGUF's family, and a Hugging Face config from its metadata."""

from collections.abc import Collection

from strata_vllm.errors import StrataError
from strata_vllm.formats.gguf.metadata import Metadata
from strata_vllm.formats.gguf.rope import rope_config
from strata_vllm.formats.hf_config import MAX_LAYERS, Config
from strata_vllm.formats.quoting import quote
from strata_vllm.models.common.family import GgufFamily, gguf_families


class OtherModel(StrataError):
    """The file is sound, but of an architecture that Strata does not read."""


def read_family(metadata: Metadata) -> GgufFamily:
    architecture, known = metadata.text("general.architecture"), gguf_families()
    keys = metadata.under(architecture)
    if architecture not in known and "block_count" in keys and not keys.integer("expert_count", 0, least=0):
        raise OtherModel(
            f"{metadata.path} is a dense model ({quote(architecture)}), with no experts for Strata to place. "
            "Choose a mixture-of-experts model."
        )
    if architecture not in known:
        raise OtherModel(
            f"{metadata.path} has the unsupported architecture {quote(architecture)}. "
            f"Use a GGUF file of {', '.join(known)}, or safetensors of a class that docs/models.md lists as served."
        )
    if any(key.startswith("prism.hadamard.") for key in metadata.values):
        raise StrataError(
            f"{metadata.path} has Hadamard-rotated weights (prism.hadamard.*), which Strata cannot undo. "
            "Use a file made by upstream llama.cpp."
        )
    return known[architecture]


def build_config(family: GgufFamily, metadata: Metadata, tensors: Collection[str], vocab_size: int) -> Config:
    keys = metadata.under(family.architecture)
    num_blocks = keys.integer("block_count", most=MAX_LAYERS)
    num_heads, num_kv_heads = keys.multiple_and_divisor("attention.head_count", "attention.head_count_kv", True)
    config = {
        "dtype": "bfloat16",
        "hidden_act": "silu",
        "vocab_size": vocab_size,
        "tie_word_embeddings": "output.weight" not in tensors,
        "num_hidden_layers": num_blocks - keys.integer("nextn_predict_layers", 0, least=0, most=num_blocks - 1),
        "hidden_size": keys.integer("embedding_length"),
        "num_attention_heads": num_heads,
        "num_key_value_heads": num_kv_heads,
        "num_experts_per_tok": keys.per_layer("expert_used_count", most=keys.integer("expert_count")),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        **rope_config(keys),
    }
    return config | family.read_config(keys, config, tensors)


def read_head_size(keys: Metadata, common: Config) -> int:
    size = keys.integer("attention.key_length", common["hidden_size"] // common["num_attention_heads"] or None)
    require_head_size(keys, size, "attention.value_length")
    return size


def require_head_size(keys: Metadata, size: int, *names: str) -> None:
    for name in names:
        if keys.integer(name, size) != size:
            raise keys.unsupported(name, f"needs it to be the size of a head, {size}, in this architecture")
