"""A checkpoint, passed from the process that checked it to those that load it. They look nothing up by name."""

from dataclasses import replace
from typing import Any

from strata_vllm.errors import StrataError
from strata_vllm.formats.gguf.shards import read_shards
from strata_vllm.formats.held_files import HeldPath, hand_over, take_over
from strata_vllm.models.common.checkpoint import Checkpoint, describe_gguf, describe_gguf_draft
from strata_vllm.models.common.gguf_model import read_gguf
from strata_vllm.models.common.overriding import with_overrides
from strata_vllm.models.common.safetensors_model import describe_safetensors, describe_safetensors_draft
from strata_vllm.models.common.tower import Tower, read_gguf_tower, read_safetensors_tower
from strata_vllm.spec.launch import ModelFiles
from strata_vllm.spec.pictures import Pictures


def hand_over_checkpoint(checkpoint: Checkpoint, overrides: dict[str, Any] | None) -> ModelFiles:
    """`overrides` are as the user gave them."""
    draft, tower = checkpoint.draft, checkpoint.tower
    return ModelFiles(
        is_gguf=checkpoint.gguf is not None,
        files=tuple(map(hand_over, checkpoint.files)),
        overrides=overrides,
        has_draft=draft is not None,
        draft_files=tuple(map(hand_over, draft.gguf.paths)) if draft and draft.gguf else (),
        tower_files=tuple(map(hand_over, tower.paths)) if tower and checkpoint.gguf else (),
    )


def take_over_checkpoint(model: ModelFiles, wants_draft: bool) -> Checkpoint:
    files, has_draft = tuple(map(take_over, model.files)), wants_draft and model.has_draft
    if model.is_gguf:
        gguf = read_gguf(read_shards(files))
        draft = describe_gguf_draft(gguf, tuple(map(take_over, model.draft_files))) if has_draft else None
        checkpoint = describe_gguf(gguf)
    else:
        _require_same_config(files[0])
        checkpoint = describe_safetensors(files)
        draft = describe_safetensors_draft(checkpoint) if has_draft else None
    return replace(with_overrides(checkpoint, model.overrides), draft=draft)


def take_over_tower(model: ModelFiles, checkpoint: Checkpoint, pictures: Pictures) -> Tower:
    tower: Tower | None
    if checkpoint.gguf:
        tower = read_gguf_tower(checkpoint.gguf, read_shards(tuple(map(take_over, model.tower_files))))
    else:
        tower = read_safetensors_tower(checkpoint.files, checkpoint.spec.hidden_size)
    assert tower is not None
    return replace(tower, mean=pictures.mean, deviation=pictures.deviation, most_tokens=pictures.most_tokens)


def _require_same_config(held: HeldPath) -> None:
    """vLLM has read the config and the tokenizer by their names, which must still have been this model's."""
    named = held.parent / held.name
    if not (named.exists() and named.samefile(held)):
        raise StrataError(f"{held.parent} was replaced or removed while the server started. Start again.")
