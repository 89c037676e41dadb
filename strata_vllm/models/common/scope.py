"""Says which GGUF tensors make each dense Hugging Face parameter, and what the converter did to them."""

from dataclasses import dataclass, replace
from typing import Any

from strata_vllm.formats.gguf.header import FileTensor
from strata_vllm.formats.gguf.inventory import Inventory
from strata_vllm.formats.gguf.weights import Transposition, Weight
from strata_vllm.formats.hf_config import Config

EMBEDDING = "model.embed_tokens.weight"


@dataclass(frozen=True)
class Scope:
    """One module. Methods take the HF name, then the GGUF name, each without its prefix and ".weight"."""

    inventory: Inventory
    weights: dict[str, Weight]
    config: Config
    has_offset_norms: bool
    hf_prefix: str = ""
    gguf_prefix: str = ""

    def child(self, module: str, gguf_prefix: str = "") -> "Scope":
        return replace(self, hf_prefix=f"{self.hf_prefix}{module}.", gguf_prefix=self.gguf_prefix + gguf_prefix)

    def take(self, source: str, *shape: int, suffix: str = ".weight") -> FileTensor:
        return self.inventory.take(self.gguf_prefix + source + suffix, shape)

    def take_rows(self, merged: str, columns: int, **rows: int) -> list[FileTensor]:
        parts = {f"{self.gguf_prefix}{source}.weight": count for source, count in rows.items()}
        return self.inventory.take_rows(f"{self.gguf_prefix}{merged}.weight", parts, columns)

    def add(self, name: str, weight: Weight, suffix: str = ".weight") -> None:
        self.weights[self.hf_prefix + name + suffix] = weight

    def matrix(self, name: str, *parts: FileTensor, is_packable: bool = True, **orders: Any) -> None:
        shape = (sum(part.shape[0] for part in parts), parts[0].shape[1])
        self.add(name, Weight(shape, parts, is_packable, **orders))

    def linear(self, name: str, source: str, *shape: int, **options: Any) -> None:
        self.matrix(name, self.take(source, *shape), **options)

    def norm(self, name: str, source: str, size: int) -> None:
        restore = (lambda values: values - 1) if self.has_offset_norms else None
        self.add(name, Weight((size,), (self.take(source, size),), restore=restore))

    def bias(self, name: str, source: str, size: int) -> None:
        self.add(name, Weight((size,), (self.take(source, size, suffix=".bias"),)), ".bias")

    def parameter(self, name: str, source: str, *shape: int, suffix: str = ".weight", restore: Any = None) -> None:
        """One that is no layer's weight. `suffix` is the GGUF's. It is not rounded on its way."""
        self.add(name, Weight(shape, (self.take(source, *shape, suffix=suffix),), restore=restore, is_float32=True), "")

    def conv(self, name: str, source: str, channels: int, taps: int, rows: Transposition | None = None) -> None:
        self.add(name, Weight((channels, 1, taps), (self.take(source, channels, taps),), rows=rows))

    def layer_norms(self, after_attention: str) -> None:
        self.norm("input_layernorm", "attn_norm", self.config["hidden_size"])
        self.norm("post_attention_layernorm", after_attention, self.config["hidden_size"])

    def attention(self, has_norms: bool, is_gated: bool = False, interleaves: bool = False) -> None:
        """With a gate, each head's follows its query. Where llama.cpp `interleaves`, it rotates neighbouring rows of a
        head, and HF rotates its two halves."""
        config = self.config
        hidden, heads, kv_heads = config["hidden_size"], config["num_attention_heads"], config["num_key_value_heads"]
        size = config.get("head_dim", hidden // heads)
        rows = {"attn_q": heads * size * (1 + is_gated), "attn_k": kv_heads * size, "attn_v": kv_heads * size}
        q, k, v = self.take_rows("attn_qkv", hidden, **rows)
        for name, part, count in (("q_proj", q, heads), ("k_proj", k, kv_heads)):
            self.matrix(name, part, rows=Transposition(size // 2, 2, batch=count) if interleaves else None)
        self.matrix("v_proj", v)
        self.linear("o_proj", "attn_output", hidden, heads * size)
        if has_norms:
            self.norm("q_norm", "attn_q_norm", size)
            self.norm("k_norm", "attn_k_norm", size)
        for source, count in rows.items() if config.get("attention_bias") else ():
            self.bias(f"{source[-1]}_proj", source, count)

    def mlp(self, width: int, ending: str = "") -> None:
        """A dense layer's, or a shared expert."""
        hidden = self.config["hidden_size"]
        self.linear("gate_proj", f"gate{ending}", width, hidden)
        self.linear("up_proj", f"up{ending}", width, hidden)
        self.linear("down_proj", f"down{ending}", hidden, width)
