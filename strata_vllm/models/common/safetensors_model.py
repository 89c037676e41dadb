"""A folder of safetensors, checked and sized from the files' headers."""

import math
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from strata_vllm.errors import StrataError
from strata_vllm.formats.gguf.header import DOWNLOAD_AGAIN
from strata_vllm.formats.gguf.shards import require_shards, shard_names
from strata_vllm.formats.held_files import HeldPath, hold
from strata_vllm.formats.hf_config import USE_UNQUANTIZED, num_experts, read_config, read_json
from strata_vllm.formats.quoting import quote, quote_all
from strata_vllm.models.common.checkpoint import Checkpoint, Draft

INDEX = "model.safetensors.index.json"
_BYTES_PER_WEIGHT = 2  # F32 files are loaded as 16-bit too
_UNQUANTIZED = ("BF16", "F16", "F32", "I64")  # the last for buffers

LAYER = re.compile(r"(?:^|\.)layers\.(\d{1,9})\.")
EXPERT = re.compile(r"\.experts\.|\.block_sparse_moe\.(?:input|output)_linear\.")
NOT_IN_VRAM = re.compile(r"(?:^|\.)(?:mtp|visual|vision_\w+|audio_\w+|multi_modal_projector|ple_embedding)\.")
_TABLE_SHARD = re.compile(r"(.*\.ngram_embedding\.)shard_\d+\.weight")
_DRAFT_TYPES = ("qwen4_exp_text", "qwen3_5_moe_text")
# The field with the experts' width, for the models that have three such matrices per expert.
_WIDTH_FIELDS = {
    "granitemoe": "intermediate_size",
    "qwen3_moe": "moe_intermediate_size",
    "qwen3_5_moe_text": "moe_intermediate_size",
    "qwen4_exp_text": "moe_intermediate_size",
}


def open_safetensors(folder: Path) -> Checkpoint:
    config_file = hold(folder / "config.json")
    read_config(config_file, folder)  # what it rules out is said before what the folder lacks
    names = [path.name for path in folder.iterdir() if path.is_file()]
    files = (config_file, *(hold(folder / name) for name in weight_files(folder, names, folder)))
    return describe_safetensors(files, _weight_map(folder) if INDEX in names else ())


def describe_safetensors(files: tuple[HeldPath, ...], indexed: Iterable[str] = ()) -> Checkpoint:
    """`indexed` names the tensors that the folder's index lists."""
    folder = Path(files[0].parent)
    config, sizes = read_config(files[0], folder), read_sizes(files)
    if missing := [name for name in indexed if name not in sizes]:
        raise StrataError(f"{folder} lacks tensors that its index lists: {quote_all(missing)}. {DOWNLOAD_AGAIN}")
    is_tied = config.get("tie_word_embeddings", not any("lm_head." in name for name in sizes))
    skipped = "lm_head.weight" if is_tied else "embed_tokens.weight"
    experts: Counter[int] = Counter()
    num_dense = 0
    for name, size in sizes.items():
        layer = int(match[1]) if (match := LAYER.search(name)) else -1
        if NOT_IN_VRAM.search(name) or name.endswith(skipped) or layer >= config["num_hidden_layers"]:
            continue  # some models number their MTP block as one more layer
        if EXPERT.search(name):
            experts[layer] += size
        else:
            num_dense += size
    _check_experts(folder, config, experts)
    _check_table(folder, config, sizes)
    return Checkpoint(
        path=folder,
        gguf=None,
        config=config,
        expert_bytes=_BYTES_PER_WEIGHT * experts.total(),
        dense_bytes=_BYTES_PER_WEIGHT * num_dense,
        largest_layer_expert_bytes=_BYTES_PER_WEIGHT * max(experts.values()),
        files=files,
    )


def describe_safetensors_draft(checkpoint: Checkpoint) -> Draft | None:
    """None unless the model has exactly one MTP layer, with experts."""
    sizes = {name: size for name, size in read_sizes(checkpoint.files).items() if name.startswith("mtp.")}
    layers = {match[1] for name in sizes if (match := LAYER.search(name))}
    experts = sum(size for name, size in sizes.items() if EXPERT.search(name))
    if checkpoint.config.get("model_type") not in _DRAFT_TYPES or layers != {"0"} or not experts:
        return None
    dense = sum(sizes.values()) - experts
    return Draft(checkpoint.path, None, _BYTES_PER_WEIGHT * dense, _BYTES_PER_WEIGHT * experts)


def weight_files(folder: Path, names: list[str], place: object) -> list[str]:
    """Which of the folder's files make the model. An index rules out spare copies of the weights."""
    if INDEX in names:
        files = sorted(set(_weight_map(folder).values()))
    else:
        files = sorted({shard for name in names if name.endswith(".safetensors") for shard in shard_names(name)})
    require_shards(files, set(names).__contains__, place)
    return files


def _weight_map(folder: Path) -> dict[str, str]:
    files = read_json(folder / INDEX).get("weight_map")
    if not isinstance(files, dict) or not files or not all(isinstance(file, str) for file in files.values()):
        raise StrataError(f"{folder / INDEX} has no weight_map from tensors to files. {DOWNLOAD_AGAIN}")
    return files


def read_sizes(files: tuple[HeldPath, ...]) -> dict[str, int]:
    """The number of weights in each tensor of a checkpoint's files."""
    return {name: size for file in files[1:] for name, size in _read_header(file).items()}


def _read_header(path: Path) -> dict[str, int]:
    try:
        with safe_open(os.fspath(path), "numpy") as file:  # it checks the header against the file's length
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
    except (SafetensorError, OSError) as error:
        raise StrataError(f"{path} is truncated or unreadable: {quote(str(error))}. {DOWNLOAD_AGAIN}") from error
    for name, tensor in slices.items():
        # Small integer tables, such as a hash router's, are not quantized weights.
        if tensor.get_dtype() not in _UNQUANTIZED and (name.endswith("weight") or EXPERT.search(name)):
            raise StrataError(
                f"{path} is quantized in a format that Strata lacks: tensor {quote(name)} is {tensor.get_dtype()}. "
                f"{USE_UNQUANTIZED}"
            )
    return {name: math.prod(tensor.get_shape()) for name, tensor in slices.items()}


def _check_table(folder: Path, config: dict[str, Any], names: Collection[str]) -> None:
    """vLLM takes the n-gram table for loaded once it has had any one of its shards."""
    tables = {match[1] for name in names if (match := _TABLE_SHARD.fullmatch(name))}
    num_shards = config.get("split_ngram_parts")
    if type(num_shards) is not int:
        return
    for table in tables:
        shards = (f"{table}shard_{index}.weight" for index in range(num_shards))
        if missing := next((name for name in shards if name not in names), None):
            raise StrataError(f"{folder} lacks the tensor {quote(missing)}. {DOWNLOAD_AGAIN}")


def _check_experts(folder: Path, config: dict[str, Any], experts: Counter[int]) -> None:
    """The loader would notice too, but only after the wait."""
    if not experts:
        raise StrataError(f"{folder} holds no routed experts that Strata recognises. Give a whole model's folder.")
    width = config.get(_WIDTH_FIELDS.get(str(config.get("model_type")), ""))
    if type(width) is not int:
        return
    expected = 3 * num_experts(config) * width * config["hidden_size"]
    has_dense_layers = config.get("mlp_only_layers") or config.get("decoder_sparse_step", 1) != 1
    for layer in experts if has_dense_layers else range(config["num_hidden_layers"]):
        if experts[layer] != expected:
            raise StrataError(
                f"{folder}: layer {layer}'s experts have {experts[layer]:,} weights, but config.json implies "
                f"{expected:,}. {DOWNLOAD_AGAIN}"
            )
