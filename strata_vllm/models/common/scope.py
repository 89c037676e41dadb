"""Which GGUF tensors make each dense Hugging Face parameter, and what the converter did to them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from strata_vllm.formats.gguf.header import FileTensor
from strata_vllm.formats.gguf.inventory import Inventory
from strata_vllm.formats.gguf.weights import Transposition, Weight
from strata_vllm.models.common.gguf_config import Config

if TYPE_CHECKING:  # `strata plan` reads headers, and torch takes seconds to import
    import torch

EMBEDDING = "model.embed_tokens.weight"


def take_dense(inventory: Inventory, architecture: str, config: Config) -> dict[str, Weight]:
    hidden, has_streams = config["hidden_size"], architecture == "qwen4exp"
    root = _Scope(inventory, {}, config, "", "")
    root.linear("model.embed_tokens", "token_embd", config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        layer = root.child(f"model.layers.{index}", f"blk.{index}.")
        _layer(layer, architecture, is_linear=root.is_hybrid and config["layer_types"][index] == "linear_attention")
        if index + 1 in config.get("ple_layer_ids", ()):
            _ple(layer.child("ple", "ple_"))
    if has_streams:
        _hyper_connection(root.child("model.hyper_connection_mixer", "output_hc_"), injects=False)
    else:
        root.norm("model.norm", "output_norm", hidden)
    if not config["tie_word_embeddings"]:
        root.linear("lm_head", "output", config["vocab_size"], hidden)
    return root.weights


def take_draft_dense(inventory: Inventory, architecture: str, config: Config) -> dict[str, Weight]:
    """The MTP block: a full-attention layer, what joins its two inputs, and its last norm or mixer."""
    hidden, block = config["hidden_size"], _Scope(inventory, {}, config, "mtp.", f"blk.{config['num_hidden_layers']}.")
    _layer(block.child("layers.0"), architecture, is_linear=False)
    ends = replace(block, gguf_prefix=f"{block.gguf_prefix}nextn.")
    ends.norm("pre_fc_norm_embedding", "enorm", hidden)
    ends.norm("pre_fc_norm_hidden", "hnorm", hidden * config.get("hc_count", 1))
    joined = ends.take("eh_proj", hidden, 2 * hidden)
    if architecture == "qwen4exp":
        ends.add("fc_embedding", Weight((hidden, hidden), (joined,), restore=lambda values: values[:, :hidden]))
        ends.add("fc_hidden", Weight((hidden, hidden), (joined,), restore=lambda values: values[:, hidden:]))
        _hyper_connection(ends.child("hyper_connection_mixer", "hc_head_"), injects=False)
    else:
        ends.matrix("fc", joined)
        ends.norm("norm", "shared_head_norm", hidden)
    return block.weights


@dataclass(frozen=True)
class _Scope:
    """One module. Methods take the HF name, then the GGUF name, each without its prefix and ".weight"."""

    inventory: Inventory
    weights: dict[str, Weight]
    config: Config
    hf_prefix: str
    gguf_prefix: str

    @property
    def is_hybrid(self) -> bool:
        return "layer_types" in self.config

    def child(self, module: str, gguf_prefix: str = "") -> _Scope:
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
        # The hybrids scale by 1 + weight, and the converter folds the 1 in.
        self.add(name, Weight((size,), (self.take(source, size),), restore=_minus_one if self.is_hybrid else None))

    def conv(self, name: str, source: str, channels: int, taps: int, rows: Transposition | None = None) -> None:
        self.add(name, Weight((channels, 1, taps), (self.take(source, channels, taps),), rows=rows))


def _minus_one(values: torch.Tensor) -> torch.Tensor:
    return values - 1


def _log_of_negated(values: torch.Tensor) -> torch.Tensor:
    return (-values).log()


def _layer(scope: _Scope, architecture: str, is_linear: bool) -> None:
    hidden = scope.config["hidden_size"]
    if architecture == "qwen4exp":
        _hyper_connection(scope.child("attn_hyper_connection", "hc_attn_"), injects=True)
        _hyper_connection(scope.child("mlp_hyper_connection", "hc_ffn_"), injects=True)
    else:
        scope.norm("input_layernorm", "attn_norm", hidden)
        scope.norm("post_attention_layernorm", "post_attention_norm" if scope.is_hybrid else "ffn_norm", hidden)
    if is_linear:
        _linear_attention(scope.child("linear_attn"))
    else:
        _attention(scope.child("self_attn"), architecture)
    if architecture == "granitemoe":
        router = "block_sparse_moe.router.layer"
        scope.linear(router, "ffn_gate_inp", scope.config["num_local_experts"], hidden, is_packable=False)
    else:
        _qwen_mlp(scope.child("mlp", "ffn_"))


def _attention(scope: _Scope, architecture: str) -> None:
    config = scope.config
    hidden, heads, kv_heads = config["hidden_size"], config["num_attention_heads"], config["num_key_value_heads"]
    size = config.get("head_dim", hidden // heads)
    q_rows = heads * size * (2 if scope.is_hybrid else 1)  # in the hybrids, each head's output gate follows its query
    q, k, v = scope.take_rows("attn_qkv", hidden, attn_q=q_rows, attn_k=kv_heads * size, attn_v=kv_heads * size)
    is_granite = architecture == "granitemoe"
    for name, part, count in (("q_proj", q, heads), ("k_proj", k, kv_heads)):
        # For granite, llama.cpp rotates neighbouring rows of a head, and HF rotates its two halves.
        scope.matrix(name, part, rows=Transposition(size // 2, 2, batch=count) if is_granite else None)
    scope.matrix("v_proj", v)
    scope.linear("o_proj", "attn_output", hidden, heads * size)
    if not is_granite:
        scope.norm("q_norm", "attn_q_norm", size)
        scope.norm("k_norm", "attn_k_norm", size)
    if architecture == "qwen4exp":
        _indexer(scope.child("indexer", "indexer."))


def _indexer(scope: _Scope) -> None:
    hidden, heads, size = (scope.config[key] for key in ("hidden_size", "indexer_n_heads", "indexer_head_dim"))
    scope.matrix("index_qk_proj", scope.take("q_proj", heads * size, hidden), scope.take("k_proj", size, hidden))
    scope.norm("q_layernorm", "q_norm", size)
    scope.norm("k_layernorm", "k_norm", size)


def _linear_attention(scope: _Scope) -> None:
    config = scope.config
    hidden, size = config["hidden_size"], config["linear_value_head_dim"]
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    qk_rows, v_rows = 2 * key_heads * config["linear_key_head_dim"], heads * size

    def by_head(run: int, skip: int = 0) -> Transposition | None:
        """HF keeps the value heads of one key head together; llama.cpp deals them out in rounds."""
        return Transposition(heads // key_heads, key_heads, run, skip=skip) if heads > key_heads > 1 else None

    qkv, z = scope.take_rows("attn_qkv_gate", hidden, attn_qkv=qk_rows + v_rows, attn_gate=v_rows)
    beta, alpha = scope.take_rows("ssm_beta_alpha", hidden, ssm_beta=heads, ssm_alpha=heads)
    scope.matrix("in_proj_qkv", qkv, rows=by_head(size, skip=qk_rows))
    scope.matrix("in_proj_z", z, rows=by_head(size))
    scope.matrix("in_proj_b", beta, rows=by_head(1))
    scope.matrix("in_proj_a", alpha, rows=by_head(1))
    scope.conv("conv1d", "ssm_conv1d", qk_rows + v_rows, config["linear_conv_kernel_dim"], by_head(size, skip=qk_rows))
    decay, bias = scope.take("ssm_a", heads, suffix=""), scope.take("ssm_dt", heads, suffix=".bias")
    scope.add("A_log", Weight((heads,), (decay,), rows=by_head(1), restore=_log_of_negated), suffix="")
    scope.add("dt_bias", Weight((heads,), (bias,), rows=by_head(1)), suffix="")
    scope.add("norm", Weight((size,), (scope.take("ssm_norm", size),)))  # the one norm that scales by its plain weight
    scope.linear("out_proj", "ssm_out", hidden, v_rows, columns=by_head(size))


def _qwen_mlp(scope: _Scope) -> None:
    hidden = scope.config["hidden_size"]
    scope.linear("gate", "gate_inp", scope.config["num_experts"], hidden, is_packable=False)
    if width := scope.config.get("shared_expert_intermediate_size"):
        scope.linear("shared_expert_gate", "gate_inp_shexp", 1, hidden, is_packable=False)
        scope.linear("shared_expert.gate_proj", "gate_shexp", width, hidden)
        scope.linear("shared_expert.up_proj", "up_shexp", width, hidden)
        scope.linear("shared_expert.down_proj", "down_shexp", hidden, width)


def _hyper_connection(scope: _Scope, injects: bool) -> None:
    """vLLM builds these linears without a quantization method, so none stays packed."""
    streams, rank = scope.config["hc_count"], scope.config["hc_lowrank"]
    wide = streams * scope.config["hidden_size"]
    scope.norm("hc_norm", "norm", wide)
    if injects:
        down, inject = scope.take_rows("down_inject", wide, down=rank, inject=streams)
        scope.matrix("block_inject_weight", inject, is_packable=False)
    else:
        down = scope.take("down", rank, wide)
    scope.matrix("input_mix_weight_down", down, is_packable=False)
    scope.linear("input_mix_weight_up", "up", wide, rank, is_packable=False)


def _ple(scope: _Scope) -> None:
    hidden, embed_dim = scope.config["hidden_size"], scope.config["ple_embed_dim"]
    wide = scope.config["hc_count"] * hidden
    scope.linear("key_proj", "key", wide, embed_dim)
    scope.linear("value_proj", "value", hidden, embed_dim)
    for name in ("norm_key", "norm_query", "norm_conv"):
        scope.norm(name, name, wide)
    scope.conv("conv1d", "conv1d", wide, scope.config["ple_conv_kernel_size"])
