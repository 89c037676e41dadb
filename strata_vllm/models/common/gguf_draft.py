"""A GGUF model's MTP block, from inside the model or from a file of its own."""

from dataclasses import dataclass, field

from strata_vllm.errors import StrataError
from strata_vllm.formats.gguf.experts import LayerExperts, take_experts
from strata_vllm.formats.gguf.header import FileTensor
from strata_vllm.formats.gguf.inventory import Inventory
from strata_vllm.formats.gguf.metadata import Metadata
from strata_vllm.formats.gguf.shards import Shards, read_shards
from strata_vllm.formats.gguf.weights import Weight
from strata_vllm.formats.held_files import HeldPath
from strata_vllm.formats.hf_config import Config
from strata_vllm.formats.quoting import quote
from strata_vllm.models.common.gguf_config import build_config, read_family
from strata_vllm.models.common.gguf_model import GgufModel
from strata_vllm.models.common.scope import Scope

_GEOMETRY = (
    "num_hidden_layers", "hidden_size", "vocab_size", "num_attention_heads", "num_key_value_heads", "head_dim",
    "num_experts_per_tok", "moe_intermediate_size",
)  # fmt: skip


@dataclass(frozen=True, eq=False)
class GgufDraft:
    paths: tuple[HeldPath, ...]
    dense: dict[str, Weight] = field(repr=False)  # by HF parameter name, from "mtp."
    experts: LayerExperts = field(repr=False)
    # The tiers give every layer as many experts. A pruned model's draft has more, so it is held as several layers.
    layers: list[LayerExperts] = field(repr=False)

    @property
    def num_experts(self) -> int:
        return self.experts.gate.num_experts


def open_draft(model: GgufModel, files: tuple[HeldPath, ...]) -> GgufDraft:
    """The first MTP block in `files`, which may be the model's own. Raises StrataError if it is not this model's."""
    if files == model.paths:
        return _take_block(model, model.paths, model.mtp, model.config.get("num_experts", 0))
    return read_draft(model, read_shards(files))


def read_draft(model: GgufModel, shards: Shards) -> GgufDraft:
    config = _config_if_it_belongs(model, shards)
    return _take_block(model, shards.paths, shards.tensors, config.get("num_experts", 0))


def _take_block(
    model: GgufModel, paths: tuple[HeldPath, ...], tensors: dict[str, FileTensor], num_experts: int
) -> GgufDraft:
    config, layer = model.config | {"num_experts": num_experts}, model.config["num_hidden_layers"]
    copies = (f"blk.{layer}.nextn.embed_tokens.", f"blk.{layer}.nextn.shared_head_head.")  # the model's own serve
    block = {name: each for name, each in tensors.items() if name.startswith(f"blk.{layer}.")}
    if not model.family.has_draft or not block:
        raise StrataError(f"{paths[0]} holds no MTP block that Strata can run. Give the model's mtp-*.gguf file.")
    inventory = Inventory(paths[0], block)
    inventory.take_prefixed(copies)
    scope = Scope(inventory, {}, config, model.family.has_offset_norms, "mtp.", f"blk.{layer}.")
    model.family.take_draft(scope)
    width, hidden = config[model.family.width_key], config["hidden_size"]
    experts = take_experts(inventory, layer, num_experts, width, hidden)
    inventory.check_empty()
    return GgufDraft(paths, scope.weights, experts, experts.in_runs(model.config["num_experts"]))


def _config_if_it_belongs(model: GgufModel, shards: Shards) -> Config:
    metadata = Metadata(shards.paths[0], shards.metadata)

    def refusal(difference: str) -> StrataError:
        return StrataError(
            f"{metadata.path} is a draft for another model than {model.paths[0].name}: {difference}. "
            "Give this model's own mtp-*.gguf file."
        )

    if (family := read_family(metadata)) is not model.family:
        raise refusal(f"its architecture is {quote(family.architecture)}, not {quote(model.family.architecture)}")
    tokens = metadata.values.get("tokenizer.ggml.tokens", model.vocabulary.tokens)
    config = build_config(family, metadata, shards.tensors, len(tokens) if isinstance(tokens, list) else 0)
    for key in _GEOMETRY:
        if config.get(key) != model.config.get(key):
            raise refusal(f"its {key} is {config.get(key)}, not {model.config.get(key)}")
    if config.get("num_experts", 0) < model.config.get("num_experts", 0):
        raise refusal(f"it has {config['num_experts']} experts, fewer than the model's {model.config['num_experts']}")
    if tokens != model.vocabulary.tokens:
        raise refusal("its vocabulary differs")
    return config
