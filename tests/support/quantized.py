"""The tiny models in quantized safetensors, with transformers' answers on the same weights dequantized."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

from benchmarks.accuracy.quantizing import config_of, quantize, quantize_folder
from tests.support import tiny_models

MIXED = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
# Each layer of experts, and each projection of attention, in a form of its own. v_proj stays as floats in its stack.
EVERY_FORM = {
    r"layers\.0\.mlp\.experts|q_proj": "modelopt-nvfp4",
    r"layers\.1\.mlp\.experts|o_proj": "block-fp8",
    r"layers\.2\.mlp\.experts|lm_head": "compressed-nvfp4",
    r"layers\.3\.mlp\.experts": "compressed-mxfp4",
    r"layers\.[01]\..*k_proj": "compressed-fp8",
    r"k_proj|embed_tokens": "modelopt-fp8",
}
NVIDIA = {r"^mtp\..*\.experts\.": "block-fp8", r"\.experts\.": "modelopt-nvfp4"}


def write_quantized(source, folder, forms, config=MIXED):
    """`forms` go by the first pattern that a matrix's name has."""

    def form_of(name):
        return next((form for pattern, form in forms.items() if re.search(pattern, name)), None)

    quantize_folder(source, folder, form_of, config)
    return folder / "quantized"


def write_in_one_form(source, folder, form):
    """All that publishers quantize, but for the tiny shared expert's down, whose rows are not whole NVFP4 blocks."""
    projections = r"_proj(_qkv|_z)?\.weight" if "fp8" in form else r"(?<!shared_expert\.down)_proj(_qkv|_z)?\.weight"
    return write_quantized(source, folder, {projections: form}, config_of(form))


def write_as_nvidias(source, folder):
    """As nvidia/Qwen3.8-Flash-Next-NVFP4: nested in a multimodal model, with an FP8 draft and n-gram table."""
    import transformers

    model = write_quantized(source, folder, NVIDIA)
    tensors, plain = (load_file(folder / name / "model.safetensors") for name in ("quantized", "dequantized"))
    shards = sorted(name for name in tensors if ".ngram_embedding.shard_" in name)
    stored, _ = quantize(torch.cat([tensors[name] for name in shards]), "modelopt-fp8")
    scale = tensors[shards[0].partition("shard_")[0] + "weight_scale"] = stored["weight_scale"].bfloat16()
    for name, codes in zip(shards, stored["weight"].chunk(len(shards)), strict=True):
        tensors[name], plain[name] = codes.clone(), codes.bfloat16() * scale
    nested = {re.sub(r"^model\.", "model.language_model.", name): each.clone() for name, each in tensors.items()}
    save_file(nested, model / "model.safetensors", {"format": "pt"})
    save_file({name: each.clone() for name, each in plain.items()}, folder / "dequantized" / "model.safetensors")
    text = json.loads((source / "config.json").read_text())
    outer = transformers.Qwen4ExpConfig(text_config=text).to_dict() | {"text_config": text, "dtype": "bfloat16"}
    algorithms = {f"model.language_model.layers.{layer}.mlp.experts": "NVFP4" for layer in range(4)}
    algorithms["model.language_model.layers.1.ple.ple_embedding.ngram_embedding"] = "FP8"
    algorithms["mtp.layers.0.mlp.experts"] = "FP8_BLOCK_SCALES"
    recipe = MIXED | {"quantized_layers": {name: {"quant_algo": each} for name, each in algorithms.items()}}
    outer |= {"architectures": ["Qwen4ExpForConditionalGeneration"], "quantization_config": recipe}
    del text["architectures"]
    (model / "config.json").write_text(json.dumps(outer))
    return model


def add_unused_draft(model, block):
    """A copy of the last layer, with the fields by which configs tell of it."""
    tensors, config = load_file(model / "model.safetensors"), json.loads((model / "config.json").read_text())
    copy = {name.replace("model.layers.3", block): each.clone() for name, each in tensors.items()}
    save_file({name: each.clone() for name, each in (copy | tensors).items()}, model / "model.safetensors")
    (model / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1, "num_mtp_modules": 1}))
    return model


def references(folder, lengths=(12, 40)):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder / "dequantized", dtype=torch.float32)
    return tiny_models._reference(model, lengths)
