"""A safetensors model's config.json, and what it alone rules out."""

import json
from pathlib import Path
from typing import Any

from strata_vllm.errors import StrataError
from strata_vllm.formats.gguf.header import DOWNLOAD_AGAIN
from strata_vllm.formats.quoting import quote

USE_UNQUANTIZED = "Use the model's BF16 or FP16 safetensors, or a GGUF quant of it."

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_TESTED_TYPES = ("granitemoe", "qwen3_moe", "qwen3_5_moe", "qwen3_5_moe_text", "qwen4_exp", "qwen4_exp_text")
_INHERITED = ("architectures", "tie_word_embeddings", "dtype", "torch_dtype")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise StrataError(f"Cannot read {path}: {error.strerror}. Give the folder of a whole model.") from error
    except (ValueError, RecursionError) as error:
        raise StrataError(f"{path} is not valid JSON. {DOWNLOAD_AGAIN}") from error
    if not isinstance(content, dict):
        raise StrataError(f"{path} is not a JSON object. {DOWNLOAD_AGAIN}")
    return content


def read_config(file: Path, place: object) -> dict[str, Any]:
    """The text model's config. A multimodal model nests it, and keeps a few of its fields outside."""
    outer = read_json(file)
    text = outer["text_config"] if isinstance(outer.get("text_config"), dict) else outer
    config = {key: outer[key] for key in _INHERITED if key in outer} | text
    # MLX writes "quantization".
    if quantization := outer.get("quantization_config") or text.get("quantization_config") or outer.get("quantization"):
        method = quantization.get("quant_method", quantization) if isinstance(quantization, dict) else quantization
        raise StrataError(f"{place} is quantized in a format that Strata lacks: {quote(method)}. {USE_UNQUANTIZED}")
    model_type = outer.get("model_type")
    if not isinstance(model_type, str) or not ("auto_map" in outer or _is_known(model_type)):
        raise StrataError(
            f"{place} has the unknown architecture {quote(model_type)} (model_type in config.json). "
            "Choose a mixture-of-experts model that transformers and vLLM know."
        )
    if not num_experts(config):
        raise StrataError(
            f"{place} is a dense model ({quote(model_type)}), with no experts for Strata to place. "
            "Serve it without --plugin strata, or choose a mixture-of-experts model."
        )
    for key in ("num_hidden_layers", "hidden_size", *(key for key in _EXPERT_COUNTS if config.get(key))):
        if type(config.get(key)) is not int or config[key] < 1:
            raise StrataError(
                f"{place}: {key} in config.json is {quote(config.get(key))}, but must be a positive integer. "
                f"{DOWNLOAD_AGAIN}"
            )
    return config


def _is_known(model_type: str) -> bool:
    if model_type in _TESTED_TYPES:  # transformers takes seconds to import
        return True
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    return model_type in CONFIG_MAPPING_NAMES


def num_experts(config: dict[str, Any]) -> int:
    return next((config[key] for key in _EXPERT_COUNTS if config.get(key)), 0)


def expert_layers(config: dict[str, Any]) -> list[int]:
    """The layers that have routed experts."""
    dense, step = config.get("mlp_only_layers") or (), config.get("decoder_sparse_step") or 1
    layers = range(config.get("first_k_dense_replace") or 0, config["num_hidden_layers"])
    return [layer for layer in layers if layer not in dense and (layer + 1) % step == 0]
