"""A checkpoint under --hf-overrides."""

from dataclasses import replace
from typing import Any

from strata_vllm.errors import StrataError
from strata_vllm.formats.hf_config import read_json
from strata_vllm.models.common.checkpoint import Checkpoint
from strata_vllm.models.common.classes import class_of, require_served
from strata_vllm.models.common.overrides import NESTED, canonical, merged, read_overrides


def with_overrides(checkpoint: Checkpoint, given: Any) -> Checkpoint:
    if given in (None, {}):
        return checkpoint
    own, outer = checkpoint.config, {} if checkpoint.gguf else read_json(checkpoint.files[0])
    is_nested = isinstance(outer.get(NESTED), dict)
    overrides = read_overrides(given, own, outer if is_nested else None, is_gguf=checkpoint.gguf is not None)
    if "architectures" in given and require_served(class_of(given), None, "--hf-overrides") is not checkpoint.family:
        raise StrataError("--hf-overrides cannot make the model one of another family. Leave `architectures` out.")
    config, num_experts = merged(own, overrides.followed), checkpoint.spec.num_experts
    if config.get("num_experts_per_tok", 0) > num_experts:
        raise StrataError(f"--hf-overrides: num_experts_per_tok must be at most the model's {num_experts}.")
    return replace(
        checkpoint,
        config=config,
        overrides=overrides,
        canonical_overrides=canonical(given, overrides, own, is_nested),
        config_before_overrides=own,
    )
