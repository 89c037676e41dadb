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
from strata_vllm.formats.hf_config import Config, read_geometry
from strata_vllm.models.common.family import GgufFamily, splittings
from strata_vllm.models.common.gguf_config import build_config, read_family
from strata_vllm.models.common.scope import Scope

if TYPE_CHECKING:  # `strata plan` reads headers, and torch takes seconds to import
    import torch


@dataclass(frozen=True, eq=False)
class GgufModel:
    family: GgufFamily
    paths: tuple[HeldPath, ...]
    metadata: dict[str, Any] = field(repr=False)
    config: Config = field(repr=False)  # config.json for the text-only class
    generation_config: Config = field(repr=False)
    vocabulary: Vocabulary = field(repr=False)
    dense: dict[str, Weight] = field(repr=False)  # by HF parameter name
    constants: dict[str, list[int]] = field(repr=False)  # by HF name
    experts: dict[int, LayerExperts] = field(repr=False)  # by layer, of those that have any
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
    family = read_family(metadata)
    refuse_foreign_layout(shards, family.architecture)
    refuse_unfollowed(metadata, family.architecture, family.unfollowed)
    vocabulary = read_vocabulary(metadata, splittings())
    config = {
        **{f"{role}_token_id": vocabulary.role_ids.get(role) for role in ("bos", "eos")},
        **build_config(family, metadata, shards.tensors, len(vocabulary.tokens)),
    }
    keys, inventory = metadata.under(family.architecture), Inventory(metadata.path, shards.tensors)
    geometry, generation = read_geometry(config, metadata.path), generation_config(metadata, config, vocabulary)
    dense = _take_dense(family, Scope(inventory, {}, config, family.has_offset_norms))
    shape = geometry.num_experts, config[family.width_key], geometry.hidden_size
    experts = {
        layer: take_experts(inventory, layer, *shape, family.has_expert_biases) for layer in geometry.expert_layers
    }
    table, constants = family.take_table(inventory, keys)
    blocks = range(geometry.num_hidden_layers, keys.integer("block_count"))
    mtp = inventory.take_prefixed(tuple(f"blk.{index}." for index in blocks))
    inventory.check_empty()
    return GgufModel(
        family, shards.paths, shards.metadata, config, generation, vocabulary, dense, constants, experts, table, mtp
    )


def _take_dense(family: GgufFamily, root: Scope) -> dict[str, Weight]:
    config = root.config
    root.linear("model.embed_tokens", "token_embd", config["vocab_size"], config["hidden_size"])
    for index in range(config["num_hidden_layers"]):
        family.take_layer(root.child(f"model.layers.{index}", f"blk.{index}."), index)
    family.take_last_norm(root)
    if not config["tie_word_embeddings"]:
        root.linear("lm_head", "output", config["vocab_size"], config["hidden_size"])
    return root.weights
