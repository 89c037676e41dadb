"""What tells one model's state from another's."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from strata_vllm.conversations.entries import VERSION
from strata_vllm.models.common.checkpoint import Checkpoint

_LENGTH_SETS_ROPE = ("longrope", "dynamic")


def model_files(checkpoint: Checkpoint) -> list[Path]:
    if checkpoint.gguf:
        return list(checkpoint.gguf.paths)
    held: dict[Path, Path] = {file: file for file in checkpoint.files}  # a name may be another file's by now
    names = [checkpoint.path / "config.json", *sorted({*checkpoint.path.glob("*.safetensors"), *checkpoint.files[1:]})]
    return [held.get(name, name) for name in names]


def fingerprint(files: Iterable[Path]) -> str:
    """Reading the weights would take a minute. No write leaves the change time as it was, whatever is done after."""
    statuses = [path.stat() for path in files]
    return _digest([[each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns] for each in statuses])


def describe(checkpoint: Checkpoint, config: Any) -> dict[str, Any]:
    """`config` is vLLM's. Nothing that placement or drafting may change belongs here."""
    model, cache = config.model_config, config.cache_config
    rope = getattr(model.hf_text_config, "rope_parameters", None) or {}
    return {
        "model": str(checkpoint.path),
        "fingerprint": fingerprint(model_files(checkpoint)),
        "dtype": str(model.dtype).removeprefix("torch."),
        "kv_cache_dtype": cache.cache_dtype,
        "indexer_kv_dtype": config.attention_config.indexer_kv_dtype,
        "unquantized_layers": cache.kv_cache_dtype_skip_layers,
        "state_dtypes": [cache.mamba_cache_dtype, cache.mamba_ssm_cache_dtype],
        "hf_overrides": checkpoint.adjustments,
        "rope_length": model.max_model_len if rope.get("rope_type") in _LENGTH_SETS_ROPE else None,
    }


def folder_name(description: dict[str, Any]) -> str:
    """The model's path is only for people: a link to it is the same model."""
    return _digest(description | {"model": None, "version": VERSION})


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
