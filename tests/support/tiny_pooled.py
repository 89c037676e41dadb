"""Tiny random models whose converters need more than transformers saves. Each is built when it is first asked for."""

import hashlib
import json
import shutil
import sys
import zlib
from functools import partial
from pathlib import Path
from unittest.mock import patch

from filelock import FileLock

from tests.support import llama_cpp, tiny_models
from tests.support.tiny_models import END_OF_TEXT, HIDDEN, NUM_EXPERTS, VOCAB, TinyModel

PRE_TOKENIZERS = {"flint": "flint", "glm5-next": "glm4", "deepseek4": "joyai-llm"}
_LENGTHS = {"flint": (12, 40, 70), "glm5-next": (12, 40, 70), "deepseek4": (12, 40, 133)}  # one pools 128 tokens
_FP8 = tuple(f"{name}.weight" for name in ("wq_a", "wq_b", "attn.wkv", "wo_a", "wo_b", "w1", "w2", "w3"))
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_CLEAR_PICK = 0.03  # of the scores' deviation. Nearer than that, rounding may pick another pool.


def tiny_model(architecture: str) -> TinyModel:
    """Its one GGUF is Q8_0, or for DeepSeek what the converter makes of FP8 and MXFP4."""
    code = b"".join(Path(file).read_bytes() for file in (__file__, tiny_models.__file__))
    root = llama_cpp.TOOLS / "tiny-pooled" / architecture / hashlib.sha256(code).hexdigest()[:12]
    llama_cpp.TOOLS.mkdir(exist_ok=True)
    with FileLock(llama_cpp.TOOLS / f"tiny-{architecture}.lock"):
        if not root.is_dir():
            shutil.rmtree(root.parent, ignore_errors=True)
            _build(architecture, root.with_name("draft"))
            root.with_name("draft").rename(root)
    plain, quantized = json.loads((root / "references.json").read_text())
    return TinyModel(root / "hf", root / "model.gguf", plain, root / "model.gguf", quantized)


def _build(architecture, root):
    import torch
    from safetensors.torch import load_file, save_file

    config, published = _config(architecture)
    model, file = _model(architecture, config), root / "hf" / "model.safetensors"
    model.save_pretrained(root / "hf")
    tiny_models._tokenizer("glm4moe").save_pretrained(root / "hf")
    if architecture == "deepseek4":
        (root / "hf" / "chat_template.jinja").unlink()  # the converter brings its own
    tensors = load_file(file)

    def answers(values):
        save_file({name: each.contiguous() for name, each in values.items()}, file, {"format": "pt"})
        loaded, report = type(model).from_pretrained(root / "hf", dtype=torch.float32, output_loading_info=True)
        assert not any(report.values()), report
        return _reference(loaded, _LENGTHS[architecture])

    if architecture == "deepseek4":
        tensors, values = _as_deepseek_publishes(tensors)
        references = [[], answers(values)]
    else:
        quantized = answers({name: _as_q8_0(name, each, config) for name, each in tensors.items()})
        references = [answers(tensors), quantized]
    save_file(tensors, file, {"format": "pt"})
    (root / "references.json").write_text(json.dumps(references))
    saved = json.loads((root / "hf" / "config.json").read_text())
    saved.get("text_config", saved).update(published)
    (root / "hf" / "config.json").write_text(json.dumps(saved))
    arguments = [root / "hf", "--outfile", root / "model.gguf", "--outtype", "q8_0"]
    llama_cpp.convert([(PRE_TOKENIZERS[architecture], arguments)])


def _config(architecture):
    """With the fields that the published config.json has and transformers does not write. Limits are low, to bite."""
    import transformers

    common = dict(
        vocab_size=VOCAB, hidden_size=HIDDEN, num_hidden_layers=4, num_experts_per_tok=2, moe_intermediate_size=64,
        max_position_embeddings=4096, rms_norm_eps=1e-5, bos_token_id=END_OF_TEXT + 5, eos_token_id=END_OF_TEXT + 2,
    )  # fmt: skip
    if architecture == "flint":
        config = transformers.FlintConfig(
            **common, num_attention_heads=4, num_key_value_heads=2, head_dim=64, num_experts=NUM_EXPERTS,
            intermediate_size=192, shared_expert_intermediate_size=128, mlp_only_layers=[0], sliding_window=9,
            layer_types=["full_attention", "sliding_attention"] * 2,
            rope_parameters=dict(rope_type="default", rope_theta=5000.0),
        )  # fmt: skip
        return config, dict(no_rope_layer_indices=[0, 2], router_score_function="sigmoid", use_sliding_window=True)
    common |= dict(
        n_routed_experts=NUM_EXPERTS, routed_scaling_factor=1.75, swiglu_limit=1.25, q_lora_rank=96, index_n_heads=8,
        index_head_dim=64, hc_sinkhorn_iters=3, hc_eps=1e-5,
    )  # fmt: skip
    if architecture == "glm5-next":
        text = transformers.Glm5NextTextConfig(
            **common, num_attention_heads=2, num_key_value_heads=2, intermediate_size=192, kv_lora_rank=128,
            qk_nope_head_dim=64, v_head_dim=32, index_topk=16, index_kpool=4, linear_num_heads=2, pad_token_id=None,
            linear_lower_bound=-1.5, mlp_layer_types=["dense"] + ["sparse"] * 3,
        )  # fmt: skip
        vision = dict(depth=1, hidden_size=32, intermediate_size=32, num_heads=2, out_hidden_size=HIDDEN)
        vision |= dict(projection_intermediate_size=32, patch_size=4)
        linear = dict(num_heads=2, head_dim=128, short_conv_kernel_size=4, gate_lower_bound=-1.5)
        return transformers.Glm5NextConfig(text_config=text, vision_config=vision), dict(
            linear_attn_config=linear, mla_use_nope=True, mhc=True, first_k_dense_replace=1, scoring_func="sigmoid",
            topk_method="noaux_tc", num_nextn_predict_layers=0, indexer_rope_interleave=True,
        )  # fmt: skip
    published = dict(compress_ratios=[0, 128, 0, 4], num_hash_layers=1, qk_rope_head_dim=32)
    yarn = dict(rope_type="yarn", factor=16.0, original_max_position_embeddings=256, beta_fast=16.0, beta_slow=2.0)
    config = transformers.DeepseekV4Config(
        **common, **published, num_attention_heads=4, head_dim=128, o_groups=2, o_lora_rank=64, sliding_window=6,
        index_topk=4, rope_theta=5000.0, compress_rope_theta=20000.0, rope_parameters=dict(yarn),
        num_nextn_predict_layers=0,
    )  # fmt: skip
    return config, published | dict(rope_parameters=None, rope_scaling=yarn)


def _model(architecture, config):
    import torch
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    model = (AutoModelForImageTextToText if hasattr(config, "text_config") else AutoModelForCausalLM).from_config(
        config
    )
    for name, parameter in model.named_parameters():
        generator = torch.Generator().manual_seed(zlib.crc32(f"{architecture} {name}".encode()))
        if ".visual." not in name:
            parameter.data = _values(name, parameter.data, config.get_text_config(), generator)
    tiny_models._with_router_biases(model.bfloat16())
    generator = torch.Generator().manual_seed(0)
    for module in model.modules():
        if hasattr(module, "tid2eid"):
            module.tid2eid = torch.rand(VOCAB, NUM_EXPERTS, generator=generator).topk(2).indices
    return model


def _values(name, initial, config, generator):
    import torch

    def normal(deviation):
        return deviation * torch.randn(initial.shape, generator=generator)

    if name.endswith(("sinks", "base", "position_bias", "_ape")):
        return normal(1) + 2 * name.endswith("sinks")  # a sink must weigh as much as several tokens
    if name.endswith("A_log"):
        return normal(0.3)
    if name.endswith("dt_bias"):
        return normal(1) - 2  # a long memory
    values = tiny_models._values(name, initial, config, generator)
    if name.endswith("o_b_proj.weight"):
        values[:NUM_EXPERTS] /= 32
    return values * (2 if name.endswith(("q_b_proj.weight", "o_b_proj.weight")) else 1)


def _as_q8_0(name, values, config):
    import torch

    if name.endswith("kv_b_proj.weight"):  # the keys' half is stored transposed
        text = config.get_text_config()
        keys, rest = values.unflatten(0, (text.num_attention_heads, -1)).split(text.qk_nope_head_dim, dim=1)
        halves = tiny_models.as_q8_0(name, keys.mT.contiguous()).mT, tiny_models.as_q8_0(name, rest)
        return torch.cat(halves, dim=1).flatten(0, 1)
    return tiny_models.as_q8_0(name, values) if name.endswith(".weight") and ".visual." not in name else values


def _as_deepseek_publishes(tensors):
    """Routed experts in MXFP4 and most other matrices in FP8. Returns those, and the values that the GGUF has."""
    import torch

    stored, values, levels = {}, {}, torch.tensor(_E2M1)
    for saved_name, each in tensors.items():
        name = saved_name.removeprefix("model.").replace("embed_tokens", "embed").replace("head.hc", "head")
        name = name.replace(".attn.norm.", ".attn.kv_norm.")  # transformers does not undo these
        scale_name, stored[name], values[saved_name] = name.removesuffix("weight") + "scale", each, each
        if ".experts." in name:
            runs = each.float().unflatten(1, (-1, 32))
            exponents = (runs.abs().amax(-1, keepdim=True) / 6).log2().ceil()
            codes = (runs.abs().div(exponents.exp2())[..., None] - levels).abs().argmin(-1)
            values[saved_name] = (levels[codes] * runs.sign() * exponents.exp2()).flatten(1)
            codes = (codes + 8 * (runs < 0)).flatten(1).to(torch.uint8)
            stored[name] = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int8)
            stored[scale_name] = (exponents[..., 0] + 127).to(torch.uint8)
        elif name.endswith(_FP8):
            stored[name] = (each.float() * 64).to(torch.float8_e4m3fn)
            stored[scale_name] = torch.full([-(-size // 128) for size in each.shape], 127 - 6, dtype=torch.uint8)
            values[saved_name] = tiny_models.as_q8_0(name, stored[name].float() / 64)
    return stored, values


def _reference(model, lengths):
    """Only the last layer picks pools, so only a step's last token must pick clearly. Other prompts are spoiled."""
    module, is_unclear = sys.modules[type(model).__module__], []
    if not hasattr(module, "select_topk_indices"):
        return tiny_models._reference(model, lengths)
    select = module.select_topk_indices

    def select_and_note(scores, budget, *rest):
        ranked = scores[:, -1].sort(descending=True).values
        ranked = ranked[:, ranked[0].isfinite()]
        if ranked.shape[1] > budget:
            is_unclear.append(ranked[:, budget - 1] - ranked[:, budget] < _CLEAR_PICK * ranked.std(1))
        return select(scores, budget, *rest)

    def run(*args, **kwargs):
        output = model(*args, **kwargs)
        while is_unclear:
            output.logits[is_unclear.pop()] = 0
        return output

    parts = {"select_topk_indices": select_and_note}
    if chunked := getattr(module, "chunk_kimi_delta_attention", None):  # chunks of 64 take gigabytes
        parts["chunk_kimi_delta_attention"] = partial(chunked, chunk_size=8)
    with patch.multiple(module, **parts):
        return tiny_models._reference(run, lengths)


if __name__ == "__main__":
    for each in PRE_TOKENIZERS:
        print(tiny_model(each).gguf)
