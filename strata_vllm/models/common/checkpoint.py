"""What is known of a model before any weight is read."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from strata_vllm.formats.gguf.metadata import Metadata
from strata_vllm.formats.gguf.rope import implied_scaling
from strata_vllm.formats.held_files import HeldPath
from strata_vllm.models.common.gguf_draft import GgufDraft
from strata_vllm.models.common.gguf_model import GgufModel
from strata_vllm.models.common.overrides import Overrides
from strata_vllm.models.common.scope import EMBEDDING


@dataclass(frozen=True)
class Draft:
    """An MTP block. It uses the model's embedding and head."""

    path: Path
    gguf: GgufDraft | None
    dense_bytes: int
    expert_bytes: int

    @property
    def num_layers(self) -> int:
        """That its experts are held as."""
        return len(self.gguf.layers) if self.gguf else 1


@dataclass(frozen=True)
class Checkpoint:
    path: Path  # the first GGUF shard, or the folder of safetensors
    gguf: GgufModel | None
    config: dict[str, Any]  # Hugging Face's config of the text model
    expert_bytes: int  # routed experts
    dense_bytes: int  # the rest that sits in VRAM: not an untied embedding, the n-gram table or vision
    largest_layer_expert_bytes: int
    draft: Draft | None = None  # an MTP block counts in the totals above only if it is used
    files: tuple[HeldPath, ...] = ()  # the GGUF's shards, or config.json and then the safetensors
    fetched_draft: Path | None = None  # an MTP file from the hub, not yet chosen
    overrides: Overrides | None = None  # `config` has them
    canonical_overrides: dict[str, Any] = field(default_factory=dict)
    config_before_overrides: dict[str, Any] | None = None

    @property
    def own_config(self) -> dict[str, Any]:
        """As the model's files have it."""
        return self.config_before_overrides or self.config

    @property
    def adjustments(self) -> dict[str, Any]:
        """What the state of a conversation depends on, of the config, besides the plain reading of the files."""
        gguf = self.gguf
        implied = implied_scaling(Metadata(self.path, gguf.metadata).under(gguf.architecture)) if gguf else {}
        return self.canonical_overrides | implied

    @property
    def files_with_draft(self) -> set[HeldPath]:
        return {*self.files, *(self.draft.gguf.paths if self.draft and self.draft.gguf else ())}

    @property
    def gguf_paths(self) -> set[Path]:
        return {path for part in (self.gguf, self.draft and self.draft.gguf) if part for path in part.paths}


def describe_gguf(model: GgufModel) -> Checkpoint:
    layer_bytes = [layer.num_bytes for layer in model.experts.values()]
    dense_bytes = sum(weight.loaded_bytes for weight in model.dense.values())
    if not model.config["tie_word_embeddings"]:
        dense_bytes -= model.dense[EMBEDDING].loaded_bytes
    sizes = sum(layer_bytes), dense_bytes, max(layer_bytes)
    return Checkpoint(Path(model.paths[0]), model, model.config, *sizes, files=model.paths)
