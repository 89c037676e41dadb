"""Rotary position embeddings, with llama.cpp's reading of the keys and its defaults for those that are absent."""

import math
from typing import Any

from strata_vllm.formats.gguf.metadata import Metadata

DEFAULT_BASE = 10_000.0
_YARN_OPTIONS = {"yarn_attn_factor": "attention_factor", "yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow"}


def rope_config(keys: Metadata) -> dict[str, Any]:
    context = keys.integer("context_length")
    scaling = _scaling(keys, context)
    if scaling["rope_type"] == "yarn":  # vLLM's table of positions ends there
        context = min(context, int(scaling["factor"] * scaling["original_max_position_embeddings"]))
    rope = {"rope_theta": keys.number("rope.freq_base", DEFAULT_BASE), **scaling}
    return {"max_position_embeddings": context, "rope_parameters": rope}


def factor_key(keys: Metadata) -> str:
    return "rope.scaling.factor" if "rope.scaling.factor" in keys else "rope.scale_linear"


def implied_scaling(keys: Metadata) -> dict[str, float]:
    """The keys that scale positions or attention without rope.scaling.type and its factor saying so."""
    names = ["rope.scaling.attn_factor"] + [factor_key(keys)] * ("rope.scaling.type" not in keys)
    return {name: value for name in names if (value := keys.number(name, 1.0, allow_zero=True)) not in (0, 1)}


def _scaling(keys: Metadata, context: int) -> dict[str, Any]:
    kind = keys.text("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn"):
        raise keys.unsupported("rope.scaling.type", "follows only none, linear or yarn")
    factor = 1.0 if kind == "none" else keys.number(factor_key(keys), 0.0, allow_zero=True) or 1.0
    magnitude = keys.number("rope.scaling.attn_factor", 1.0)
    if factor < 1:
        raise keys.unsupported(factor_key(keys), "only stretches positions, by a factor of 1 or more")
    if kind == "yarn":
        return _yarn(keys.under("rope.scaling"), factor, context, magnitude)
    if magnitude == 1:
        return {"rope_type": "default"} if factor == 1 else {"rope_type": kind, "factor": factor}
    if factor > 1:
        raise keys.unsupported("rope.scaling.attn_factor", "cannot combine it with linear scaling")
    # YaRN by a factor of 1 moves no position, and is the one form in which vLLM scales the rotated values.
    return {
        "rope_type": "yarn", "factor": 1.0, "original_max_position_embeddings": context, "attention_factor": magnitude,
    }  # fmt: skip


def _yarn(keys: Metadata, factor: float, context: int, magnitude: float) -> dict[str, Any]:
    yarn = {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": keys.integer("original_context_length", 0, least=0) or context,
        **{field: keys.number(key) for key, field in _YARN_OPTIONS.items() if key in keys},
    }
    if magnitude != 1:
        yarn["attention_factor"] = magnitude * yarn.get("attention_factor", 1 + 0.1 * math.log(factor))  # type: ignore[operator]
    return yarn
