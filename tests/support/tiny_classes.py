"""For each of vLLM's classes that is served from safetensors: a tiny model, and an engine's answers beside its own."""

import json
import multiprocessing
import os
import re
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from types import MappingProxyType
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from benchmarks.accuracy.quantizing import config_of, quantize_folder
from tests.support import random_models
from tests.support.random_models import small_config


class Tiny(NamedTuple):
    model_type: str
    fields: Mapping = MappingProxyType({})  # besides random_models.SMALL
    wrapper: str | None = None  # the model type that has this one as its text_config
    towers: Mapping | None = None


WINDOWS = dict(sliding_window=16, layer_types=["sliding_attention", "full_attention"] * 2)
LATENT = dict(
    kv_lora_rank=512, q_lora_rank=96, qk_rope_head_dim=64, qk_nope_head_dim=128, v_head_dim=128, num_key_value_heads=4
)  # fmt: skip
BIASED = dict(topk_method="noaux_tc", scoring_func="sigmoid")  # as published. Only vLLM reads them.
GRANITE = dict(attention_multiplier=0.1875, embedding_multiplier=4.0, residual_multiplier=0.75, logits_scaling=1.5)
MAMBA = dict(
    layer_types=["mamba", "attention"] * 2, shared_intermediate_size=96, mamba_n_heads=4, mamba_d_state=64,
    mamba_chunk_size=32, position_embedding_type="nope",
)  # fmt: skip
AFM = dict(score_func="sigmoid", route_norm=True, route_scale=1.5, mup_enabled=True, n_group=1, topk_group=1)
# vLLM's window is a token longer than transformers', so the prompt stays inside it.
COHERE = WINDOWS | dict(sliding_window=64, logit_scale=1.0, expert_selection_fn="sigmoid", num_shared_experts=1)
# Sarvam's tensors and arithmetic are Ling's. These are the fields by which Ling's config says so.
LING = dict(
    use_bias=False, use_qkv_bias=False, use_qk_norm=True, use_rmsnorm=True, score_function="sigmoid",
    router_dtype="fp32", moe_router_enable_expert_bias=True, num_shared_experts=1, embedding_dropout=0.0,
)  # fmt: skip
DELTA_NET = dict(
    layer_types=["linear_attention"] * 3 + ["full_attention"], linear_num_key_heads=2, linear_num_value_heads=4,
    linear_key_head_dim=64, linear_value_head_dim=64,
)  # fmt: skip
SECTIONS = dict(rope_type="default", rope_theta=5000.0, mrope_section=[12, 10, 10], mrope_interleaved=True)
QUARTER = SECTIONS | dict(partial_rotary_factor=0.25, mrope_section=[3, 3, 2])
HALF = dict(rope_type="default", rope_theta=5000.0, partial_rotary_factor=0.5, mrope_section=[4, 6, 6])
QWEN_TOWER = dict(vision_config=dict(depth=1, hidden_size=64, intermediate_size=64, num_heads=2, out_hidden_size=128))
TOWER = dict(vision_config=dict(num_hidden_layers=1, hidden_size=64, intermediate_size=64, num_attention_heads=2))
GEMMA = WINDOWS | dict(
    enable_moe_block=True, top_k_experts=2, hidden_size_per_layer_input=0, attention_k_eq_v=True, global_head_dim=128,
    num_global_key_value_heads=1, final_logit_softcapping=30.0,
)  # fmt: skip
LLAMA = dict(num_experts_per_tok=1, intermediate_size_mlp=192, intermediate_size=64, attention_chunk_size=32)

TINY = {
    "AfmoeForCausalLM": Tiny("afmoe", WINDOWS | AFM),
    "AXK1ForCausalLM": Tiny("axk1", LATENT),
    "BailingMoeForCausalLM": Tiny("sarvam_moe", LING),
    "BailingMoeV2ForCausalLM": Tiny("sarvam_moe", LING),
    "Cohere2MoeForCausalLM": Tiny("cohere2_moe", COHERE),
    "DeepseekV2ForCausalLM": Tiny("deepseek_v2", LATENT),
    "DeepseekV3ForCausalLM": Tiny("deepseek_v3", LATENT | BIASED),
    "Dots1ForCausalLM": Tiny("dots1", dict(n_shared_experts=1)),
    "Ernie4_5_MoeForCausalLM": Tiny("ernie4_5_moe", dict(moe_k=2)),
    "ExaoneMoeForCausalLM": Tiny("exaone_moe", WINDOWS),
    "ExaoneMoEForCausalLM": Tiny("exaone_moe", WINDOWS),
    "FlexOlmoForCausalLM": Tiny("flex_olmo"),
    "Gemma4ForCausalLM": Tiny("gemma4_text", GEMMA),
    "Gemma4ForConditionalGeneration": Tiny("gemma4_text", GEMMA, "gemma4", TOWER),
    "Glm4MoeForCausalLM": Tiny("glm4_moe", dict(head_dim=64)),
    "Glm4MoeLiteForCausalLM": Tiny("glm4_moe_lite", LATENT | BIASED | dict(first_k_dense_replace=1)),
    "Glm4vMoeForConditionalGeneration": Tiny(
        "glm4v_moe_text", dict(head_dim=64, use_qk_norm=False, rope_parameters=HALF), "glm4v_moe", QWEN_TOWER
    ),
    "GraniteMoeForCausalLM": Tiny("granitemoe", GRANITE),
    "GraniteMoeHybridForCausalLM": Tiny("granitemoehybrid", GRANITE | MAMBA),
    "GraniteMoeSharedForCausalLM": Tiny("granitemoeshared", GRANITE | dict(shared_intermediate_size=96)),
    "GraniteMoeSWAForCausalLM": Tiny("granitemoe_swa", GRANITE | WINDOWS | dict(shared_intermediate_size=96)),
    "HunYuanMoEV1ForCausalLM": Tiny("hunyuan_v1_moe", dict(moe_topk=2)),
    "HYV3ForCausalLM": Tiny(
        "hy_v3", dict(first_k_dense_replace=1, expert_hidden_dim=64, qk_norm=True, route_norm=True)
    ),
    "Kolibri1ForCausalLM": Tiny("kolibri1", WINDOWS),
    "LagunaForCausalLM": Tiny("laguna", WINDOWS),
    "Lfm2MoeForCausalLM": Tiny("lfm2_moe", dict(layer_types=["conv", "full_attention"] * 2)),
    "Llama4ForCausalLM": Tiny("llama4_text", LLAMA),
    "Llama4ForConditionalGeneration": Tiny("llama4_text", LLAMA, "llama4", TOWER),
    "MellumForCausalLM": Tiny("mellum", WINDOWS),
    "MiniCPM5MoEForCausalLM": Tiny("minicpm5_moe"),
    "MiniMaxM2ForCausalLM": Tiny("minimax_m2", dict(rotary_dim=32, use_routing_bias=True, scoring_func="sigmoid")),
    "MixtralForCausalLM": Tiny("mixtral"),
    "OlmoeForCausalLM": Tiny("olmoe"),
    "Param2MoEForCausalLM": Tiny("param2moe"),
    "PhiMoEForCausalLM": Tiny("phimoe", dict(attention_bias=True, lm_head_bias=True)),
    "Qwen2MoeForCausalLM": Tiny("qwen2_moe", dict(num_experts_per_tok=6)),
    "Qwen3MoeForCausalLM": Tiny("qwen3_moe"),
    "Qwen3NextForCausalLM": Tiny("qwen3_next", DELTA_NET),
    "Qwen3VLMoeForConditionalGeneration": Tiny(
        "qwen3_vl_moe_text", dict(rope_parameters=SECTIONS, norm_topk_prob=True), "qwen3_vl_moe", QWEN_TOWER
    ),
    "Qwen3_5MoeForCausalLM": Tiny("qwen3_5_moe_text", DELTA_NET | dict(rope_parameters=QUARTER)),
    "Qwen3_5MoeForConditionalGeneration": Tiny(
        "qwen3_5_moe_text", DELTA_NET | dict(rope_parameters=QUARTER), "qwen3_5_moe", QWEN_TOWER
    ),
    "SarvamMLAForCausalLM": Tiny("sarvam_mla", LATENT),
    "SarvamMoEForCausalLM": Tiny("sarvam_moe"),
    "SolarOpenForCausalLM": Tiny("solar_open"),
}


def in_a_fork(function, *args):
    """Of a process that has imported vLLM."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.support.warm_vllm", __name__])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *args).result()


def write_tiny(name, folder):
    from transformers import CONFIG_MAPPING

    tiny, file = TINY[name], folder / "config.json"
    config = small_config(tiny.model_type, **tiny.fields)
    if tiny.wrapper:
        config = CONFIG_MAPPING[tiny.wrapper](text_config=config.to_dict(), **tiny.towers)
    # Gemma does not scale its attention. Without small keys, rounding alone moves its logprobs by 0.2.
    factors = [("k_norm.weight", 1 / 8)] * ("Gemma" in name)
    random_models.write_random(_loader(name).from_config(config), folder, factors)
    file.write_text(json.dumps(json.loads(file.read_text()) | {"architectures": [name]}))


def _transpose_experts(folder):
    tensors = load_file(folder / "model.safetensors")
    stacks = {key: each.mT.contiguous() for key, each in tensors.items() if ".experts." in key and each.ndim == 3}
    assert stacks
    save_file({key: each.clone() for key, each in (tensors | stacks).items()}, folder / "model.safetensors")


def write_quantized_tiny(name, folder, form, stacks=None, left=r"layers\.2\..*experts\.\d"):
    """More than publishers quantize: every matrix of the text model that has whole blocks and is not `left`.

    With `stacks`, experts stay in one tensor: "as saved" by transformers, or "transposed" from that.
    """
    write_tiny(name, folder / "floats")
    shapes = {key: each.shape for key, each in load_file(folder / "floats" / "model.safetensors").items()}

    def form_of(key):
        has_blocks = key not in shapes or shapes[key][1] % (64 if "nvfp4" in form else 32) == 0
        return form if has_blocks and not re.search(f"vis|multi_modal|{left}", key) else None

    quantize_folder(folder / "floats", folder, form_of, config_of(form), keeps_stacks=bool(stacks))
    if stacks == "transposed":
        _transpose_experts(folder / "quantized")
    return _reference(name, folder / "dequantized")


def compare(name, folder, dtype, transposes=False):
    """How far the engine's logprobs are from the model's at each place, and from those of one with no experts."""
    _log_to(folder)
    write_tiny(name, folder / "model")
    model = _reference(name, folder / "model")
    if transposes:
        _transpose_experts(folder / "model")
    return _differences(_start(name, folder / "model", dtype), model)


def compare_quantized(name, folder, form, dtype="float32", stacks=None):
    """As `compare`. Then what the plan counts as packed but the engine expands, if that runs in this process."""
    _log_to(folder)
    model = write_quantized_tiny(name, folder, form, stacks)
    engine = _start(name, folder / "quantized", dtype)
    miscounted = [] if torch.cuda.is_available() else engine.apply_model(_miscounted)[0]
    return *_differences(engine, model), miscounted


def _miscounted(model):
    from strata_vllm.layers.linear import PackedLinearMethod
    from strata_vllm.layers.routed_experts import TieredExpertsMethod

    methods = [getattr(module, "quant_method", None) for module in model.modules()]
    packed = {name for method in methods if isinstance(method, PackedLinearMethod) for name in method.sources}
    checkpoint = next(method._weights.checkpoint for method in methods if isinstance(method, TieredExpertsMethod))
    return [name for name, weight in checkpoint.quantized.dense.items() if weight.is_packed and name not in packed]


def _loader(name):
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    return AutoModelForImageTextToText if TINY[name].wrapper else AutoModelForCausalLM


def _reference(name, folder):
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    return _loader(name).from_pretrained(folder, **options)


def _log_to(folder):
    with (folder / "log").open("w") as log:
        os.dup2(log.fileno(), 1), os.dup2(log.fileno(), 2)


def _start(name, model, dtype):
    from vllm import LLM

    settings = {"state_dir": str(model.parent / "state")}
    return LLM(
        str(model), dtype=dtype, max_model_len=128, max_num_seqs=2, max_num_batched_tokens=32,
        block_size=TINY[name].fields.get("attention_chunk_size"),
        additional_config={"strata": settings | ({} if os.environ.get("TRITON_INTERPRET") else {"gpus": "0:4GiB"})},
    )  # fmt: skip


def _differences(engine, model):
    from vllm import SamplingParams

    # In 16 bits, only many places show an error among the roundings, and one changed route can spoil a whole prompt.
    lengths, of_prompt = ((45,), None) if engine.model_config.dtype == torch.float32 else ((45, 47, 48), 3)
    sampling = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=3, prompt_logprobs=of_prompt)
    prompts = [{"prompt_token_ids": random_models.prompt_of(length)} for length in lengths]
    results = engine.generate(prompts, sampling, use_tqdm=False)
    if torch.cuda.is_available():
        engine.llm_engine.engine_core.shutdown()
    found = [each for result in results for each in _differences_of(result, model)]
    for key, parameter in model.named_parameters():
        if ".experts." in key or "output_linear" in key:
            parameter.data.zero_()
    return found, [each for result in results for each in _differences_of(result, model)]


def _differences_of(result, model):
    reply = result.outputs[0]
    places = (result.prompt_logprobs or [])[1:] + reply.logprobs
    logprobs = [{token: each.logprob for token, each in place.items()} for place in places]
    return random_models.differences(model, [*result.prompt_token_ids, *reply.token_ids], logprobs).tolist()
