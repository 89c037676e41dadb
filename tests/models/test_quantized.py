"""Quantized files are sized, or refused, from their headers."""

import os
import shutil

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.accuracy.quantizing import config_of
from strata_kernels.quants.types import NVFP4
from strata_vllm.experts.host import HostExperts
from strata_vllm.launch.finding.draft import with_draft
from strata_vllm.launch.finding.locate import open_checkpoint
from tests.gguf.editing import editable
from tests.models.test_local import edit_config, refusal
from tests.support import quantized
from tests.support.blocks import quantize
from tests.support.tiny_classes import write_quantized_tiny
from tests.support.tiny_models import tiny_drafted, tiny_model

NV, FP8, PACKED, MX = (f"model.layers.{layer}.mlp.experts.5.up_proj." for layer in range(4))
TABLE = "model.language_model.layers.1.ple.ple_embedding.ngram_embedding."
MINIMAX = "model.layers.1.block_sparse_moe.experts.5."
MATRIX = 64 * 128


@pytest.fixture(scope="module")
def every_form(tmp_path_factory):
    return quantized.write_quantized(tiny_model("qwen3moe").folder, tmp_path_factory.mktemp("q"), quantized.EVERY_FORM)


@pytest.fixture(scope="module")
def nvidias(tmp_path_factory):
    return quantized.write_as_nvidias(tiny_drafted("qwen4exp").folder, tmp_path_factory.mktemp("q"))


def edited(model, folder, changes):
    """A change is a function of the tensor, or None to drop it."""
    copy, tensors = shutil.copytree(model, folder / "model"), load_file(model / "model.safetensors")
    changed = tensors | {name: change and change(tensors.get(name)).contiguous() for name, change in changes.items()}
    save_file({name: each for name, each in changed.items() if each is not None}, copy / "model.safetensors")
    return copy


def test_the_planner_gets_the_sizes_that_are_loaded(every_form):
    checkpoint = open_checkpoint(str(every_form))
    layers = checkpoint.spec.layers

    nvfp4, fp8 = 3 * (MATRIX * 9 // 16 + 128), 2 * MATRIX * 132 // 128 + MATRIX * 36 // 32
    assert [layer.experts.num_bytes // 16 for layer in layers] == [nvfp4, fp8, nvfp4, 3 * MATRIX * 17 // 32]
    held = [HostExperts.repacked(checkpoint.quantized.experts[False, layer]).shape.num_bytes for layer in range(4)]
    assert held == [layer.experts.num_bytes // 16 for layer in layers]
    q, k, v, o, floats = (
        256 * 128 * 40 // 64,
        128 * 132,
        2 * 128 * 128,
        128 * 256 * 2,
        2 * (16 * 128 + 2 * 128 + 2 * 64),
    )
    assert layers[0].dense.num_bytes == q + k + v + o * 132 // 256 + floats
    assert checkpoint.spec.head.num_bytes == 384 * 128 * 40 // 64 + 2 * 128
    assert checkpoint.spec.embedding_bytes == 384 * 128 * 2


def test_a_draft_of_a_wider_type_sets_the_room_for_a_layer_only_where_it_runs(nvidias):
    checkpoint = open_checkpoint(str(nvidias))
    spec = with_draft(checkpoint, "auto").spec

    assert spec.ring_bytes(1, has_draft=True) == spec.draft.experts.num_bytes > 16 * 3 * MATRIX
    assert spec.ring_bytes(2, has_draft=True) == spec.draft.experts.num_bytes + spec.largest_layer_expert_bytes
    assert spec.ring_bytes(1, has_draft=False) == 16 * 3 * (MATRIX * 9 // 16 + 128)


def test_an_older_modelopt_checkpoint_needs_no_recipe_in_its_config(every_form, tmp_path):
    edit_config(folder := edited(every_form, tmp_path, {}), quantization_config=None)

    assert open_checkpoint(str(folder)).spec.layers == open_checkpoint(str(every_form)).spec.layers


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        (NV + "weight_scale", None, "lacks its scales"),
        (NV + "weight_scale_2", None, "lacks its scales"),
        (FP8 + "weight_scale_inv", None, "lacks its scales"),
        (PACKED + "weight_global_scale", None, "lacks its scales"),
        (MX + "weight_scale", None, "lacks its scales"),
        ("model.layers.0.self_attn.q_proj.weight_scale_2", None, "lacks its scales"),
        (
            NV + "weight_scale",
            lambda scales: scales.T,
            "of shape (8, 64), but its weights need F8_E4M3 of shape (64, 8)",
        ),
        (NV + "weight_scale", lambda scales: scales.half(), "is F16"),
        (NV + "weight_scale_2", lambda scale: scale.repeat(2), "of shape (2,)"),
        (FP8 + "weight_scale_inv", lambda scales: scales.repeat(64, 1), "of shape (64, 1)"),
        (FP8 + "weight_scale_inv", lambda scales: scales.to(torch.uint8), "is U8"),
        (MX + "weight_scale", lambda scales: scales[:, :2], "of shape (64, 2)"),
        (NV + "pre_quant_scale", lambda _: torch.ones(128), "no place for"),
        (FP8 + "weight_zero_point", lambda _: torch.ones(1), "no place for"),
        (FP8 + "weight", lambda codes: codes.view(torch.float8_e5m2), "is F8_E5M2"),
        (FP8 + "weight", lambda codes: codes[:32], "config.json implies (64, 128)"),
        (NV + "weight", lambda codes: codes[:, :48], "needs a multiple of 64"),
        (NV + "weight", lambda codes: codes[None], "format that Strata lacks"),
        ("model.norm.weight_scale", lambda _: torch.ones(1), "scales no quantized weight"),
    ],
)
def test_a_bad_tensor_is_named(name, change, cause, every_form, tmp_path):
    message = refusal(edited(every_form, tmp_path, {name: change}))

    assert cause in message and f"'{name}'" in message


def test_an_expert_that_is_missing_or_unlike_the_others_is_named(every_form, tmp_path):
    scaleless = {FP8 + "weight_scale_inv": None}
    missing = edited(every_form, tmp_path / "a", scaleless | {FP8 + "weight": None})
    floats = edited(every_form, tmp_path / "b", scaleless | {FP8 + "weight": torch.Tensor.bfloat16})

    assert f"lacks the tensor '{FP8}weight'" in refusal(missing)
    assert f"'{FP8}weight' is not quantized as" in refusal(floats)


@pytest.mark.parametrize(
    ("leaf", "change", "cause"),
    [
        ("weight_scale", None, "lacks its scale"),
        ("weight_scale", lambda scale: scale.repeat(2), "of shape (2,)"),
        ("shard_1.weight", lambda codes: codes.view(torch.uint8), "format that Strata lacks"),
        ("shard_1.weight", lambda codes: codes.repeat(2, 1), "but the table's first shard has (576, 32)"),
        ("shard_1.weight", None, "lacks the tensor"),
    ],
)
def test_a_bad_table_is_named(leaf, change, cause, nvidias, tmp_path):
    message = refusal(edited(nvidias, tmp_path, {TABLE + leaf: change}))

    assert cause in message and f"ngram_embedding.{leaf}'" in message


def test_a_file_that_is_cut_short_names_the_tensor(every_form, tmp_path):
    file = edited(every_form, tmp_path, {"z": lambda _: torch.ones(9, dtype=torch.bool)}) / "model.safetensors"
    os.truncate(file, file.stat().st_size - 1)

    assert f"{file} is truncated or unreadable: it ends before tensor 'z' does" in refusal(file.parent)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "lacks: 'NVFP4_AWQ'"),
        (quantized.MIXED | {"quantized_layers": {"lm_head": {"quant_algo": "MXFP8"}}}, "lacks: 'MXFP8'"),
        ({"quant_method": "mxfp4"}, "lacks: 'mxfp4'"),
        (config_of("compressed-nvfp4") | {"format": "pack-quantized"}, "lacks: 'pack-quantized'"),
        (config_of("compressed-nvfp4") | {"transform_config": {"config_groups": {}}}, "rotated weights"),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "one pair of positive integers"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, "weight_scale_inv' is BF16 of shape"),
    ],
)
def test_a_recipe_that_cannot_be_followed_is_named(config, cause, every_form, tmp_path):
    edit_config(folder := edited(every_form, tmp_path, {}), quantization_config=config)

    assert cause in refusal(folder)


@pytest.fixture(scope="module")
def minimax(tmp_path_factory):
    """Its experts have Mixtral's names, and Strata knows no field of its config for their width."""
    write_quantized_tiny("MiniMaxM2ForCausalLM", folder := tmp_path_factory.mktemp("q"), "block-fp8")
    return folder / "quantized"


def test_experts_with_mixtrals_names_are_sized_and_ordered(minimax):
    checkpoint = open_checkpoint(str(minimax))

    fp8, floats = 192 * 128 * (2 * 132 + 144) // 128, 3 * 192 * 128 * 2
    assert [layer.experts.num_bytes // 16 for layer in checkpoint.spec.layers] == [fp8, fp8, floats, fp8]
    gate_up_down = [matrices[5].name for matrices in checkpoint.quantized.experts[False, 1]]
    assert gate_up_down == [f"{MINIMAX}{part}.weight" for part in ("w1", "w3", "w2")]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"w2.weight_scale_inv": None}, "lacks its scales"),
        ({"w2.weight": None, "w2.weight_scale_inv": None}, "lacks the tensor"),
        ({"w2.weight": lambda codes: codes[:, :160]}, "has the weights of a (128, 160) matrix"),
    ],
)
def test_a_bad_expert_of_a_class_with_no_gguf_is_named(changes, cause, minimax, tmp_path):
    message = refusal(edited(minimax, tmp_path, {MINIMAX + leaf: change for leaf, change in changes.items()}))

    assert cause in message and f"'{MINIMAX}w2.weight'" in message and "GGUF" not in message


def test_a_second_block_with_a_layers_number_does_not_replace_its_experts(minimax, tmp_path):
    tensors = load_file(minimax / "model.safetensors")
    own = {name: each for name, each in tensors.items() if "layers.1.block_sparse_moe.experts." in name}
    copies = {name.replace("model.", "model.next."): lambda _, each=each: each.clone() for name, each in own.items()}

    assert "a format that Strata lacks" in refusal(edited(minimax, tmp_path, copies))


def test_a_stack_is_refused_where_its_layer_has_experts_already(minimax, tmp_path):
    block, stack = "model.next.layers.1.mlp.experts.", {}
    for name, shape in (("gate_up_proj", (16, 384, 128)), ("down_proj", (16, 128, 192))):
        stack[block + name] = lambda _, shape=shape: torch.zeros(shape, dtype=torch.float8_e4m3fn)
        stack[f"{block}{name}_weight_scale"] = lambda _: torch.ones(())

    assert "a format that Strata lacks" in refusal(edited(minimax, tmp_path, stack))


def test_a_router_keeps_its_bias_when_it_is_quantized(tmp_path):
    write_quantized_tiny("Glm4MoeForCausalLM", tmp_path, "block-fp8")
    model, router = open_checkpoint(str(tmp_path / "quantized")).quantized, "model.layers.1.mlp.gate."

    assert router + "weight" in model.withheld and router + "e_score_correction_bias" not in model.withheld


def nvfp4_gguf():
    """Two layers' up and q are NVFP4, with the converter's scales."""
    file = editable("qwen3moe", tiny_model("qwen3moe").gguf)
    for name in (f"blk.{layer}.{role}" for layer in range(2) for role in ("ffn_up_exps", "attn_q")):
        values = torch.from_numpy(gguf.dequantize(*file.tensors[f"{name}.weight"]))
        file.tensors[f"{name}.weight"] = quantize(values, NVFP4).numpy(), gguf.GGMLQuantizationType.NVFP4
        file.add(f"{name}.scale", 16 if values.ndim == 3 else 1)
    return file


def test_a_ggufs_nvfp4_is_used_in_place_unless_it_has_scales(tmp_path):
    scaled = open_checkpoint(str(nvfp4_gguf().write(tmp_path / "a.gguf")))
    plain = open_checkpoint(str(nvfp4_gguf().keep(lambda name: ".scale" not in name).write(tmp_path / "b.gguf")))

    assert plain.is_used_in_place and not scaled.is_used_in_place
    assert scaled.spec.expert_bytes - plain.spec.expert_bytes == 2 * 16 * 3 * 128
    assert scaled.spec.dense_bytes - plain.spec.dense_bytes == 2 * 256 * 128 // 64 * 4


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda file: file.drop("blk.1.ffn_up_exps.scale"), "lacks the tensor 'blk.1.ffn_up_exps.scale'"),
        (
            lambda file: file.drop("blk.0.attn_q.scale", "blk.1.attn_q.scale").add("blk.1.attn_q.input_scale", 1),
            "lacks the tensor 'blk.1.attn_q.scale'",
        ),
        (lambda file: file.add("blk.1.ffn_up_exps.scale", 1), "'blk.1.ffn_up_exps.scale' has shape (1,)"),
        (lambda file: file.add("blk.1.attn_k.scale", 1), "no place for: 'blk.1.attn_k.scale'"),
        (
            lambda file: file.tensors.update({"blk.0.attn_q.scale": (np.ones(1, "f2"), gguf.GGMLQuantizationType.F16)}),
            "'blk.0.attn_q.scale' is F16",
        ),
    ],
)
def test_a_ggufs_bad_scale_is_named(edit, cause, tmp_path):
    edit(file := nvfp4_gguf())

    assert cause in refusal(file.write(tmp_path / "m.gguf"))
