"""gpt-oss's forms hold the same experts, and what is wrong with one is named from its headers."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from strata_kernels.quants.ggml import dequantize
from strata_vllm.device.host_memory import HostMemory
from strata_vllm.errors import StrataError
from strata_vllm.experts.host import HostExperts
from strata_vllm.launch.finding.locate import open_checkpoint
from tests.gguf.editing import Kind, editable
from tests.support.tiny_gpt_oss import HIDDEN, NUM_EXPERTS, WINDOW, tiny_gpt_oss

BLOCK = "model.layers.1.mlp.experts"


@pytest.mark.parametrize("form", ["bf16", "mxfp4", "q8_0.gguf"])
def test_experts_are_held_as_transformers_reads_them_and_the_plan_counts_them(form):
    checkpoint, floats = open_checkpoint(str(tiny_gpt_oss(form))), load_file(tiny_gpt_oss("bf16") / "model.safetensors")
    gguf, quantized = checkpoint.gguf, checkpoint.quantized
    layer = HostExperts.in_gguf(gguf.experts[1]) if gguf else HostExperts.repacked(quantized.experts[False, 1])
    places = [("gate_up_proj", slice(0, None, 2)), ("gate_up_proj", slice(1, None, 2)), ("down_proj", slice(None))]

    layer.hold(HostMemory(None))

    for matrices, (name, rows) in zip(layer.matrices, places, strict=True):
        weights = torch.stack([dequantize(matrices.blocks(expert), matrices.qtype) for expert in range(NUM_EXPERTS)])
        endings = matrices.memory.data[: NUM_EXPERTS * matrices.stride].view(NUM_EXPERTS, -1)[:, matrices.num_bytes :]
        assert torch.equal(weights, floats[f"{BLOCK}.{name}"].mT[:, rows].float())
        assert torch.equal(endings.view(torch.float32), floats[f"{BLOCK}.{name}_bias"][:, rows].float())
    assert checkpoint.spec.layers[1].experts.num_bytes == NUM_EXPERTS * layer.shape.num_bytes


def test_a_sliding_layers_kv_does_not_grow_with_the_context():
    sliding, full = open_checkpoint(str(tiny_gpt_oss("mxfp4"))).spec.layers[:2]
    assert (sliding.token_bytes(2), sliding.state_bytes) == (0, WINDOW * full.token_bytes(2))


def refusal(path):
    with pytest.raises(StrataError) as caught:
        open_checkpoint(str(path))
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("down_proj_scales", None, "lacks the tensor"),
        ("gate_up_proj_bias", None, "lacks the tensor"),
        ("gate_up_proj_scales", lambda scales: scales[..., 1:].clone(), f"shape (8, 320, {HIDDEN // 32})"),
        ("down_proj_blocks", lambda blocks: blocks.view(torch.int8), "is I8"),
        ("0.down_proj.weight", lambda _: torch.zeros(2, 2), "Use the model's MXFP4 or BF16 safetensors"),
    ],
)
def test_a_bad_tensor_is_named(name, change, cause, tmp_path):
    tensors = {
        key: each for file in tiny_gpt_oss("mxfp4").glob("*.safetensors") for key, each in load_file(file).items()
    }
    old = tensors.pop(f"{BLOCK}.{name}", None)
    save_file(tensors | ({f"{BLOCK}.{name}": change(old)} if change else {}), tmp_path / "model.safetensors")
    shutil.copy(tiny_gpt_oss("mxfp4") / "config.json", tmp_path)

    assert cause in (message := refusal(tmp_path)) and f"{BLOCK}.{name}" in message


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "Use the model's MXFP4 or BF16 safetensors, or a"),
        ({"swiglu_limit": 9.0}, "swiglu_limit in config.json is 9.0"),
        ({"layer_types": ["full_attention"] * 4}, "layer_types in config.json"),
        ({"rope_scaling": None}, "rope_scaling in config.json"),
    ],
)
def test_a_config_that_vllm_would_not_follow_is_refused(changes, cause, tmp_path):
    config = json.loads((tiny_gpt_oss("mxfp4") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    (tmp_path / "model.safetensors").touch()
    assert cause in refusal(tmp_path)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda model: model.drop("blk.2.ffn_up_exps.bias"), "lacks the tensor 'blk.2.ffn_up_exps.bias'"),
        (lambda model: model.drop("blk.2.attn_sinks.weight"), "lacks the tensor 'blk.2.attn_sinks.weight'"),
        (lambda model: model.set("{arch}.rope.scaling.type", "linear"), "only with YaRN"),
        (lambda model: model.set("{arch}.attention.layer_norm_rms_epsilon", 1e-6), "layer_norm_rms_epsilon"),
        (lambda model: model.set("{arch}.attention.sliding_window_pattern", 3, Kind.UINT32), "every other layer"),
    ],
)
def test_a_bad_gguf_is_refused(edit, cause, tmp_path):
    assert cause in refusal(edit(editable("gpt-oss", tiny_gpt_oss("q8_0.gguf"))).write(tmp_path / "m.gguf"))
