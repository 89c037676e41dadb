"""Quantized safetensors whose tensors and recipe are changed, as far as a plan and a read of each dense matrix."""

import functools
import json
import math
import os
import tempfile
from pathlib import Path

import atheris

from benchmarks.planning.sample_rigs import named_rig
from strata_placement.options import PlanOptions
from strata_placement.planner import make_plan
from strata_vllm.experts.host import HostExperts
from strata_vllm.formats.safetensors import read_tensors
from strata_vllm.launch.finding.draft import with_draft
from strata_vllm.models.common.safetensors_model import open_safetensors
from tests.fuzz.headers import NUMBERS, TEXTS
from tests.support import quantized
from tests.support.planning import alone
from tests.support.tiny_classes import write_quantized_tiny
from tests.support.tiny_gpt_oss import tiny_gpt_oss
from tests.support.tiny_models import tiny_drafted, tiny_model

ITEM_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "F8_E4M3": 1, "F8_E5M2": 1, "U8": 1, "I32": 4, "I64": 8}
LEAVES = [
    "weight",
    "weight_packed",
    "weight_scale",
    "weight_scale_2",
    "weight_scale_inv",
    "weight_global_scale",
    "bias",
]
KEYS = ["quant_method", "quant_algo", "format", "weight_block_size", "config_groups", "quantized_layers", "weights"]
KEYS += ["block_structure", "type"]
SIZES = [0, 1, 2, 4, 8, 16, 32, 48, 64, 128, 130]


@functools.cache
def _models():
    with tempfile.TemporaryDirectory() as scratch:
        write_quantized_tiny("MiniMaxM2ForCausalLM", Path(scratch, "c"), "block-fp8")
        write_quantized_tiny("Qwen3VLMoeForConditionalGeneration", Path(scratch, "d"), "block-fp8", "transposed")
        folders = (
            Path(scratch, "d", "quantized"),
            Path(scratch, "c", "quantized"),
            quantized.write_quantized(tiny_model("qwen3moe").folder, Path(scratch, "a"), quantized.EVERY_FORM),
            quantized.write_as_nvidias(tiny_drafted("qwen4exp").folder, Path(scratch, "b")),
            tiny_gpt_oss("mxfp4"),
        )
        return [((each / "config.json").read_text(), _tensors_in(each)) for each in folders]


def _tensors_in(folder):
    return {name: each for file in sorted(folder.glob("*.safetensors")) for name, each in read_tensors(file).items()}


def read(data, folder):
    choices = atheris.FuzzedDataProvider(data)
    pick = choices.PickValueInList
    text, stored = pick(_models())
    config, tensors = json.loads(text), {name: (each.dtype, each.shape) for name, each in stored.items()}
    for _ in range(choices.ConsumeIntInRange(0, 3)):
        name, kind = pick([*tensors]), choices.ConsumeIntInRange(0, 4)
        dtype, shape = tensors.pop(name)
        if kind == 1:
            tensors[name] = pick([*ITEM_BYTES]), shape
        elif kind == 2:
            tensors[name] = dtype, tuple(pick(SIZES) for _ in range(choices.ConsumeIntInRange(0, 3)))
        elif kind == 3:
            tensors[f"{name.rpartition('.')[0]}.{pick(LEAVES)}"] = dtype, shape
        elif kind == 4:
            tensors[name] = dtype, shape
            config["quantization_config"][pick(KEYS)] = _value(choices, depth=3)
    with tempfile.TemporaryDirectory(dir=folder) as model:
        Path(model, "config.json").write_text(json.dumps(config))
        _write_zeros(Path(model, "model.safetensors"), tensors)
        checkpoint = with_draft(open_safetensors(Path(model)), "auto")
        make_plan(checkpoint.spec, alone(named_rig("equal-pair"), 0), PlanOptions())
        for layer in checkpoint.quantized.experts.values():
            assert all(size % 16 == 0 for size in HostExperts.repacked(layer).shape.matrix_bytes)
        for weight in checkpoint.quantized.quantized.values():
            assert weight.read_float().shape == weight.shape


def _value(choices, depth):
    kind = choices.ConsumeIntInRange(0, 4 if depth else 2)
    if kind < 3:
        return choices.PickValueInList([NUMBERS, TEXTS, [None, True, "fp8", "compressed-tensors", [128, 128]]][kind])
    inner = [_value(choices, depth - 1) for _ in range(2)]
    return inner if kind == 3 else {choices.PickValueInList(KEYS): each for each in inner}


def _write_zeros(path, tensors):
    """But for the factors that divide, which are the float 2."""
    header, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + math.prod(shape) * ITEM_BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        first = file.write(len(text).to_bytes(8, "little") + text)
        for name in (name for name in header if name.endswith("global_scale")):
            os.pwrite(file.fileno(), b"\x40", first + header[name]["data_offsets"][0] + 3)
        file.truncate(first + end)
