"""A whole GGUF model, checked from its headers alone."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from strata_vllm.formats.gguf.experts import LayerExperts, take_experts
from strata_vllm.formats.gguf.folder import generation_config, write_folder
from strata_vllm.formats.gguf.header import FileTensor
from strata_vllm.formats.gguf.inventory import Inventory
from strata_vllm.formats.gguf.kinds import refuse_companion, refuse_foreign_layout
from strata_vllm.formats.gguf.metadata import Metadata
from strata_vllm.formats.gguf.shards import Shards, hold_shards, read_shards
from strata_vllm.formats.gguf.tokenizer import Vocabulary, read_vocabulary
from strata_vllm.formats.gguf.unfollowed import refuse_unfollowed
from strata_vllm.formats.gguf.weights import Weight
from strata_vllm.formats.held_files import HeldPath
from strata_vllm.models.common.gguf_config import Config, build_config, read_architecture
from strata_vllm.models.common.ngram import ngram_buffers, take_ngram_table
from strata_vllm.models.common.scope import take_dense

if TYPE_CHECKING:  # `strata plan` reads headers, and torch takes seconds to import
    import torch


@dataclass(frozen=True, eq=False)
class GgufModel:
    architecture: str
    paths: tuple[HeldPath, ...]
    metadata: dict[str, Any] = field(repr=False)
    config: Config = field(repr=False)  # config.json for the text-only class
    generation_config: Config = field(repr=False)
    vocabulary: Vocabulary = field(repr=False)
    dense: dict[str, Weight] = field(repr=False)  # by HF parameter name
    constants: dict[str, list[int]] = field(repr=False)  # by HF name
    experts: dict[int, LayerExperts] = field(repr=False)  # by layer
    ngram_table: FileTensor | None = field(repr=False)
    mtp: dict[str, FileTensor] = field(repr=False)  # the draft blocks, by GGUF name, with nothing undone

    @property
    def buffers(self) -> dict[str, torch.Tensor]:
        """The constants, as int64."""
        import torch

        return {name: torch.tensor(values, dtype=torch.int64, device="cpu") for name, values in self.constants.items()}

    def write_model_folder(self, state_dir: Path) -> Path:
        """A Hugging Face folder with everything but weights. Models with equal contents share one."""
        return write_folder(state_dir, self.config, self.generation_config, self.vocabulary)


def open_gguf(path: Path | str) -> GgufModel:
    """Open the model that `path` is, or is any shard of. Raises StrataError if Strata cannot serve it."""
    return read_gguf(read_shards(hold_shards(Path(path))))


def read_gguf(shards: Shards) -> GgufModel:
    metadata = Metadata(shards.paths[0], shards.metadata)
    refuse_companion(shards)
    architecture = read_architecture(metadata)
    refuse_foreign_layout(shards, architecture)
    refuse_unfollowed(metadata, architecture)
    vocabulary = read_vocabulary(metadata)
    config = {
        **{f"{role}_token_id": vocabulary.role_ids.get(role) for role in ("bos", "eos")},
        **build_config(architecture, metadata, len(vocabulary.tokens), is_tied="output.weight" not in shards.tensors),
    }

    keys, inventory = metadata.under(architecture), Inventory(metadata.path, shards.tensors)
    num_layers, has_table = config["num_hidden_layers"], bool(config.get("ple_layer_ids"))
    width = config.get("moe_intermediate_size") or config["intermediate_size"]
    model = GgufModel(
        architecture=architecture,
        paths=shards.paths,
        metadata=shards.metadata,
        config=config,
        generation_config=generation_config(metadata, config, vocabulary),
        vocabulary=vocabulary,
        dense=take_dense(inventory, architecture, config),
        constants=ngram_buffers(keys) if has_table else {},
        experts={
            layer: take_experts(inventory, layer, keys.integer("expert_count"), width, config["hidden_size"])
            for layer in range(num_layers)
        },
        ngram_table=take_ngram_table(inventory, keys) if has_table else None,
        mtp=inventory.take_prefixed(tuple(f"blk.{i}." for i in range(num_layers, keys.integer("block_count")))),
    )
    inventory.check_empty()
    return model
