"""A folder of safetensors: which files make the model, and what their headers hold."""

import math
import os
import re
from pathlib import Path

from safetensors import SafetensorError, safe_open

from strata_vllm.errors import StrataError
from strata_vllm.formats.gguf.header import DOWNLOAD_AGAIN
from strata_vllm.formats.gguf.shards import require_shards, shard_names
from strata_vllm.formats.hf_config import read_json
from strata_vllm.formats.quoting import quote

INDEX = "model.safetensors.index.json"
USE_UNQUANTIZED = "Use the model's BF16 or FP16 safetensors, or a GGUF quant of it."
LAYER = re.compile(r"(?:^|\.)layers\.(\d{1,9})\.")
EXPERT = re.compile(r"\.experts\.|\.block_sparse_moe\.(?:input|output)_linear\.")
_UNQUANTIZED = ("BF16", "F16", "F32", "I64")  # the last for buffers


def weight_files(folder: Path, names: list[str], place: object) -> list[str]:
    """Which of the folder's files make the model. An index rules out spare copies of the weights."""
    if INDEX in names:
        files = sorted(set(weight_map(folder).values()))
    else:
        files = sorted({shard for name in names if name.endswith(".safetensors") for shard in shard_names(name)})
    require_shards(files, set(names).__contains__, place)
    return files


def weight_map(folder: Path) -> dict[str, str]:
    files = read_json(folder / INDEX).get("weight_map")
    if not isinstance(files, dict) or not files or not all(isinstance(file, str) for file in files.values()):
        raise StrataError(f"{folder / INDEX} has no weight_map from tensors to files. {DOWNLOAD_AGAIN}")
    return files


def count_weights(path: Path) -> dict[str, int]:
    """In each tensor of the file."""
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
