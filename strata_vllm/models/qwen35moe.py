"""Qwen3.5 and 3.6: most layers have Gated DeltaNet in place of attention."""

from collections.abc import Collection
from dataclasses import replace

from strata_vllm.formats.gguf.metadata import Metadata
from strata_vllm.formats.gguf.rope import factor_key
from strata_vllm.formats.gguf.tokenizer import Splitting, word_pattern
from strata_vllm.formats.gguf.weights import Transposition, Weight
from strata_vllm.formats.hf_config import Config
from strata_vllm.models.common.family import GgufFamily
from strata_vllm.models.common.scope import Scope
from strata_vllm.models.common.tower import Sight
from strata_vllm.models.qwen3moe import read_sizes, take_mlp
from strata_vllm.spec.model import Parsers

DEFAULT_ATTENTION_INTERVAL = 4


class Qwen35Moe(GgufFamily):
    architecture = "qwen35moe"
    model_types: tuple[str, ...] = ("qwen3_5_moe", "qwen3_5_moe_text")
    classes: tuple[str, ...] = ("Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration")
    parsers = Parsers(tools="qwen3_coder")
    splittings = {"qwen35": Splitting(word_pattern(r"\p{L}\p{M}"), is_nfc=True)}
    has_draft = has_offset_norms = has_prompt_graphs = True
    sight = Sight("qwen3vl_merger", ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>"))
    gated_expert_block = "vllm.model_executor.models.qwen3_next:Qwen3NextSparseMoeBlock"
    published_draft = "Qwen3.6-35B-A3B", "ggml-org/Qwen3.6-35B-A3B-GGUF"

    def read_config(self, keys: Metadata, common: Config, tensors: Collection[str]) -> Config:
        return _hybrid(keys, common) | {"architectures": ["Qwen3_5MoeForCausalLM"], "model_type": "qwen3_5_moe_text"}

    def take_layer(self, layer: Scope, index: int) -> None:
        """The MTP block's follows the model's, and has attention."""
        self._take_norms(layer)
        if layer.config["layer_types"][index : index + 1] == ["linear_attention"]:
            _linear_attention(layer.child("linear_attn"))
        else:
            self._take_attention(layer.child("self_attn"))
        take_mlp(layer.child("mlp", "ffn_"))

    def take_draft(self, block: Scope) -> None:
        self.take_layer(block.child("layers.0"), block.config["num_hidden_layers"])
        ends = replace(block, gguf_prefix=f"{block.gguf_prefix}nextn.")
        ends.norm("pre_fc_norm_embedding", "enorm", block.config["hidden_size"])
        self._take_draft_ends(ends, block.config["hidden_size"])

    def _take_norms(self, layer: Scope) -> None:
        layer.layer_norms("post_attention_norm")

    def _take_attention(self, attention: Scope) -> None:
        attention.attention(has_norms=True, is_gated=True)

    def _take_draft_ends(self, ends: Scope, hidden: int) -> None:
        """What joins the block's two inputs, and what follows its layer."""
        ends.norm("pre_fc_norm_hidden", "hnorm", hidden)
        ends.linear("fc", "eh_proj", hidden, 2 * hidden)
        ends.norm("norm", "shared_head_norm", hidden)


def _hybrid(keys: Metadata, common: Config) -> Config:
    config, num_layers = read_sizes(keys, common), common["num_hidden_layers"]
    if common["rope_parameters"]["rope_type"] == "linear":
        raise keys.unsupported(factor_key(keys), "scales this architecture's positions only with YaRN")
    num_value_heads, num_key_heads = keys.multiple_and_divisor("ssm.time_step_rank", "ssm.group_count")
    value_width, _ = keys.multiple_and_divisor("ssm.inner_size", "ssm.time_step_rank")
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
        # For sparse attention, each transformers release renames "full_attention" to a term of its own.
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


def _linear_attention(scope: Scope) -> None:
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
    log = Weight((heads,), (decay,), rows=by_head(1), restore=lambda values: (-values).log(), is_float32=True)
    scope.add("A_log", log, suffix="")
    scope.add("dt_bias", Weight((heads,), (bias,), rows=by_head(1)), suffix="")
    scope.add("norm", Weight((size,), (scope.take("ssm_norm", size),)))  # the one norm that scales by its plain weight
    scope.linear("out_proj", "ssm_out", hidden, v_rows, columns=by_head(size))


FAMILY = Qwen35Moe()
