"""A model's files, checked, with all that is known of it before any weight is read."""

import hashlib
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from strata_placement.model import Weights
from strata_vllm.formats.gguf.experts import LayerExperts
from strata_vllm.formats.gguf.header import FileTensor
from strata_vllm.formats.gguf.metadata import Metadata
from strata_vllm.formats.gguf.rope import implied_scaling
from strata_vllm.formats.gguf.weights import Weight
from strata_vllm.formats.held_files import HeldPath
from strata_vllm.formats.hf_config import Config
from strata_vllm.models.common.family import Family
from strata_vllm.models.common.gguf_draft import GgufDraft, open_draft
from strata_vllm.models.common.gguf_model import GgufModel
from strata_vllm.models.common.overrides import Overrides
from strata_vllm.models.common.quantized_model import QuantizedModel
from strata_vllm.models.common.summing import Sizes, sum_up
from strata_vllm.models.common.tower import Tower
from strata_vllm.spec.model import ModelSpec


@dataclass(frozen=True)
class Draft:
    """An MTP block. It uses the model's embedding and head."""

    path: Path
    sizes: Sizes = field(repr=False)
    gguf: GgufDraft | None = None


@dataclass(frozen=True)
class Checkpoint:
    path: Path  # the first GGUF shard, or the folder of safetensors
    files: tuple[HeldPath, ...]  # the GGUF's shards, or config.json and then the safetensors
    family: Family
    config: Config
    sizes: Sizes = field(repr=False)
    gguf: GgufModel | None = None
    draft: Draft | None = None  # once one is chosen
    fetched_draft: Path | None = None  # an MTP file from the hub, not yet chosen
    overrides: Overrides | None = None  # `config` has them
    canonical_overrides: dict[str, Any] = field(default_factory=dict)
    config_before_overrides: Config | None = None
    quantized: QuantizedModel | None = field(default=None, repr=False)  # of safetensors
    tower: Tower | None = None  # once one is chosen
    fetched_tower: Path | None = None  # an mmproj from the hub, not yet chosen

    @cached_property
    def spec(self) -> ModelSpec:
        draft = self.draft
        num_draft_layers = len(draft.gguf.layers) if draft and draft.gguf else 1
        spec = sum_up(self.path, self.family, self.config, self.sizes, draft.sizes if draft else None, num_draft_layers)
        if tower := self.tower:
            return replace(spec, picture_tokens=tower.most_tokens, picture_bytes=tower.shape.loan(tower.most_tokens))
        return spec

    @property
    def profile_name(self) -> str:
        """A profile only guides the caches, so telling models apart well enough needs no weights."""
        name, own_config = self.path.name if self.gguf else str(self.path), self.config_before_overrides or self.config
        expert_bytes = sum(layer.experts.num_bytes for layer in self.spec.layers)
        return hashlib.sha256(json.dumps([name, own_config, expert_bytes], sort_keys=True).encode()).hexdigest()[:16]

    @property
    def adjustments(self) -> dict[str, Any]:
        """What the state of a conversation depends on, of the config, besides the plain reading of the files."""
        gguf = self.gguf
        implied = implied_scaling(Metadata(self.path, gguf.metadata).under(gguf.family.architecture)) if gguf else {}
        return self.canonical_overrides | implied

    @property
    def overrides_for_vllm(self) -> Overrides | None:
        """The user's. And Strata reads what is quantized, so vLLM must not choose a method of its own for it."""
        if not self.quantized:
            return self.overrides
        given, hidden = (
            self.overrides or Overrides({}, {}),
            {"quantization_config": self.family.quantization_for_vllm, "compression_config": None},
        )
        table = {"ple_embedding_dtype": None} if self.quantized.ngram_table else {}
        return Overrides(given.text | hidden | table, given.outer | hidden)

    @property
    def ngram_table(self) -> tuple[FileTensor, ...]:
        """Its shards, unless it is of floats in safetensors, which vLLM reads."""
        if self.gguf and self.gguf.ngram_table:
            return (self.gguf.ngram_table,)
        return self.quantized.ngram_table if self.quantized else ()

    @property
    def is_used_in_place(self) -> bool:
        """Whether RAM holds its experts as the page cache's own copy."""
        return self.gguf is not None and not any(layer.is_repacked for layer in self.gguf.experts.values())

    @cached_property
    def has_stacked_rows(self) -> bool:
        """Whether vLLM is given a layer's experts as one tensor. Strata reads those that are transposed, or FP8."""
        return any(name.endswith(".experts.down_proj") for name in self.sizes)

    @property
    def expert_files(self) -> set[Path]:
        """Of a GGUF. Its n-gram table may be a shard of its own, on another disk."""
        layers = [*(self.gguf.experts.values() if self.gguf else ())]
        layers += self.draft.gguf.layers if self.draft and self.draft.gguf else ()
        return {matrices.path for layer in layers for matrices in (layer.gate, layer.up, layer.down)}

    @property
    def files_with_draft(self) -> set[HeldPath]:
        return {*self.files, *(self.draft.gguf.paths if self.draft and self.draft.gguf else ())}


def describe_gguf(model: GgufModel) -> Checkpoint:
    sizes = _gguf_sizes(model.dense, ((f"model.layers.{index}", layer) for index, layer in model.experts.items()))
    return Checkpoint(Path(model.paths[0]), model.paths, model.family, model.config, sizes, model)


def describe_gguf_draft(model: GgufModel, files: tuple[HeldPath, ...]) -> Draft:
    gguf = open_draft(model, files)
    sizes = _gguf_sizes(gguf.dense, ((f"mtp.layers.{index}", layer) for index, layer in enumerate(gguf.layers)))
    return Draft(Path(files[0]), sizes, gguf)


def _gguf_sizes(dense: dict[str, Weight], experts: Iterable[tuple[str, LayerExperts]]) -> Sizes:
    sizes = {name: Weights(weight.loaded_bytes, math.prod(weight.shape)) for name, weight in dense.items()}
    for name, layer in experts:
        count = sum(each.num_experts * each.rows * each.columns for each in (layer.gate, layer.up, layer.down))
        sizes[f"{name}.mlp.experts.weight"] = Weights(layer.num_bytes, count)
    return sizes
