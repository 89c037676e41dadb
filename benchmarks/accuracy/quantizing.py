"""Quantizes safetensors with compressed-tensors, to the nearest value, and names the tensors as each publisher does."""

import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from compressed_tensors.compressors.base import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import dequantize, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from torch.nn import functional

Tensors = dict[str, torch.Tensor]

_STACK = re.compile(r"(.*)\.(input_linear|output_linear|experts\.gate_up_proj|experts\.down_proj)(?:\.weight)?$")


class Form(NamedTuple):
    preset: str  # compressed-tensors' names
    format: str
    config: dict[str, Any] | None = None  # of another publisher


FORMS = {
    "modelopt-nvfp4": Form("NVFP4A16", "nvfp4-pack-quantized", {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "modelopt-fp8": Form("FP8", "float-quantized", {"quant_method": "modelopt", "quant_algo": "FP8"}),
    "block-fp8": Form("FP8_BLOCK", "float-quantized", {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    "compressed-nvfp4": Form("NVFP4A16", "nvfp4-pack-quantized"),
    "compressed-mxfp4": Form("MXFP4A16", "mxfp4-pack-quantized"),
    "compressed-fp8": Form("FP8_DYNAMIC", "float-quantized"),
}


def config_of(form: str) -> dict[str, Any]:
    preset, format, config = FORMS[form]
    group = preset_name_to_scheme(preset, ["Linear"]).model_dump(mode="json")
    return config or {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}}


def quantize(weight: torch.Tensor, form: str) -> tuple[Tensors, torch.Tensor]:
    """A module's tensors, and the quantizer's own reading of them."""
    scheme, weight = preset_name_to_scheme(FORMS[form].preset, ["Linear"]), weight.float()
    args, (rows, columns) = scheme.weights, weight.shape
    tile = args.block_structure or (rows if args.strategy == "tensor" else 1, args.group_size or columns)
    peaks = functional.max_pool2d(weight.abs()[None], tile, ceil_mode=True)[0]
    peaks = peaks.flatten() if args.strategy == "tensor" else peaks
    state = {"weight_global_scale": generate_gparam(-peaks.max(), peaks.max())} if "nvfp4" in form else {}
    scales = calculate_qparams(-peaks, peaks, args, state.get("weight_global_scale"))[0]
    if form == "block-fp8":
        scales = scales.bfloat16().float()  # as published
    compressor = BaseCompressor.get_value_from_registry(FORMS[form].format)
    stored = compressor.compress(state | {"weight": weight, "weight_scale": scales}, scheme)
    values = compressor.decompress(stored, scheme)["weight"].float()
    if "nvfp4" in form:  # which that rounds to 16 bits
        codes = unpack_fp4_from_uint8(stored["weight_packed"], rows, columns, torch.float32)
        values = dequantize(
            codes, stored["weight_scale"].float(), args=args, global_scale=stored["weight_global_scale"]
        )
    if form == "modelopt-nvfp4":
        stored["weight"] = stored.pop("weight_packed")
        stored["weight_scale_2"] = 1 / stored.pop("weight_global_scale").reshape(())
        stored["input_scale"] = torch.tensor(0.01)
    elif form == "block-fp8":
        stored["weight_scale_inv"] = stored.pop("weight_scale").bfloat16()
    return stored, values


def quantize_stack(name: str, stack: torch.Tensor, form: str) -> tuple[Tensors, torch.Tensor]:
    """As `quantize`, for all of a layer's experts in FP8. ModelOpt gives them one scale."""
    if form == "modelopt-fp8":
        stored, values = quantize(stack.flatten(0, 1), form)
        scales = {f"{name}_weight_scale": stored["weight_scale"].reshape(()), f"{name}_input_scale": torch.tensor(0.01)}
        return {name: stored["weight"].view(stack.shape)} | scales, values.view(stack.shape)
    experts, matrices = zip(*(quantize(matrix, form) for matrix in stack), strict=True)
    codes, tiles = (torch.stack([each[leaf] for each in experts]) for leaf in ("weight", "weight_scale_inv"))
    return {name: codes, f"{name}_scale_inv": tiles}, torch.stack(matrices)


def quantize_folder(
    source: Path, target: Path, form_of: Callable[[str], str | None], config: dict[str, Any], keeps_stacks: bool = False
) -> None:
    """Writes `target`/quantized, and `target`/dequantized for transformers. `form_of` is asked for each matrix."""
    quantized, dequantized = Tensors(), Tensors()

    def add(name: str, weight: torch.Tensor) -> torch.Tensor:
        is_matrix = weight.ndim == 2 and name.endswith(".weight")
        if not (is_matrix and (form := form_of(name))):
            return quantized.setdefault(name, weight)
        stored, values = quantize(weight, form)
        quantized.update({name.removesuffix("weight") + leaf: each.contiguous() for leaf, each in stored.items()})
        return values.contiguous()

    def add_stack(name: str, stack: torch.Tensor) -> torch.Tensor:
        """Most quantizers give each expert tensors of its own."""
        parent, leaf = _STACK.findall(name)[0]
        if not (form := form_of(f"{parent}.experts.0.up_proj.weight")):
            return quantized.setdefault(name, stack)
        if keeps_stacks:
            stored, values = quantize_stack(name, stack, form)
            quantized.update(stored)
            return values
        is_transposed = parent.endswith(".feed_forward")  # Llama 4's
        parts = ("down",) if leaf in ("output_linear", "experts.down_proj") else ("gate", "up")
        matrices = (stack.mT if is_transposed else stack).unflatten(1, (len(parts), -1))
        values = torch.empty(matrices.shape)
        for expert, own in enumerate(matrices):
            for part, matrix, target in zip(parts, own, values[expert], strict=True):
                copy = matrix.clone(memory_format=torch.contiguous_format)
                target.copy_(add(f"{parent}.experts.{expert}.{part}_proj.weight", copy))
        return values.flatten(1, 2).mT.contiguous() if is_transposed else values.flatten(1, 2)

    for file in source.glob("*.safetensors"):
        for name, weight in load_file(file).items():
            dequantized[name] = (
                add_stack(name, weight) if weight.ndim == 3 and _STACK.match(name) else add(name, weight)
            )
    for name, tensors in (("quantized", quantized), ("dequantized", dequantized)):
        shutil.copytree(source, target / name, ignore=shutil.ignore_patterns("*.safetensors*"))
        save_file(tensors, target / name / "model.safetensors", {"format": "pt"})
    stated = json.loads((source / "config.json").read_text()) | {"quantization_config": config}
    (target / "quantized" / "config.json").write_text(json.dumps(stated))
