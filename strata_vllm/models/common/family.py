"""What a file in `models/` says of its family. Such a file ends by making one, as FAMILY."""

import importlib
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from typing import Any

from strata_kernels.experts.gating import Activation
from strata_vllm import models
from strata_vllm.formats.gguf.header import FileTensor
from strata_vllm.formats.gguf.inventory import Inventory
from strata_vllm.formats.gguf.metadata import Metadata
from strata_vllm.formats.gguf.tokenizer import Splitting
from strata_vllm.formats.gguf.unfollowed import Rules
from strata_vllm.formats.hf_config import Config, read_limit
from strata_vllm.models.common.scope import Scope
from strata_vllm.models.common.tower import Sight
from strata_vllm.spec.model import Parsers


class Family:
    """As it stands, it serves a model in safetensors that needs nothing of its own."""

    model_types: tuple[str, ...] = ()  # as in config.json
    classes: tuple[str, ...] = ()  # vLLM's, as config.json's `architectures` names them, that are served
    refusals: Mapping[str, str] = {}  # the cause, for each class that is not
    width_key = ""  # the config's field for the experts' width, by which their tensors are checked
    parsers = Parsers()
    has_expert_biases = False
    interleaves_experts = False  # in its safetensors, gate's and up's rows alternate
    good_formats = "BF16, FP8 or NVFP4 safetensors"  # to advise, in place of one that is refused
    quantization_for_vllm: Config | None = None  # in place of config.json's, once Strata reads what is quantized
    has_draft = False  # whether Strata runs its MTP block
    has_prompt_graphs = False  # whether vLLM cuts its graphs at attention
    sight: Sight | None = None  # if Strata reads pictures for it
    # vLLM's classes, as module:name, for which `layers/` has quicker decode.
    gated_expert_block: str | None = None  # a softmax router, and a shared expert under a sigmoid gate
    hyper_connection: str | None = None

    def traits(self, config: Config) -> dict[str, Any]:
        """Fields of its ModelSpec that most models leave alone."""
        return {"needs_bfloat16": True} if config.get("kv_lora_rank") else {}  # FlashAttention needs such a card too

    def activation(self, config: Config, layer: int) -> Activation:
        """Of that layer's routed experts. A draft's is numbered as one more."""
        return Activation(limit=read_limit(config, "swiglu_limit", layer))

    def index_bytes(self, config: Config) -> int:
        """What an attention layer keeps for each token besides its KV."""
        return 0

    def cache_sizes(self, config: Config, layer: int) -> dict[str, int]:
        """That layer's `kv_values` or `state_bytes`, where the config's usual fields do not give them."""
        return {}

    def fit_arguments(self, args: Any) -> None:
        """vLLM's, before it reads the model's config."""

    def unfollowed_fields(self, config: Config) -> Iterator[str]:
        """Those of config.json whose values vLLM's class, or Strata, would not follow."""
        if config.get("hidden_act") not in (None, "silu", "swish"):
            yield "hidden_act"

    def lacking_tensor(self, config: Config, names: Collection[str]) -> str | None:
        """One that its safetensors need, and whose absence vLLM's loader would overlook."""
        return None

    def needs_floats(self, matrix: str, config: Config) -> bool:
        """Whether a quantized matrix of its safetensors must be expanded, for vLLM's class to hold or rearrange it."""
        return matrix == "lm_head.weight"

    def patch_vllm(self, has_gpu: bool) -> None:
        """In each worker, before the model is built."""


class GgufFamily(Family, ABC):
    """One that is also read from GGUF."""

    architecture: str  # general.architecture
    width_key = "moe_intermediate_size"
    good_formats = "BF16, FP8 or NVFP4 safetensors, or a GGUF quant of it"
    splittings: Mapping[str, Splitting] = {}  # by tokenizer.ggml.pre. A file of any family may name them.
    unfollowed: Rules = {}
    has_offset_norms = False  # they scale by 1 + weight, and the converter folds the 1 in
    published_draft: tuple[str, str] | None = None  # its best-known model, and a repository of that one's mtp-*.gguf

    def needs_floats(self, matrix: str, config: Config) -> bool:
        return False

    @abstractmethod
    def read_config(self, keys: Metadata, common: Config, tensors: Collection[str]) -> Config:
        """What it adds to the `common` config, with the values that llama.cpp hard-codes and so never stores."""

    @abstractmethod
    def take_layer(self, layer: Scope, index: int) -> None:
        """All but its routed experts."""

    def take_last_norm(self, root: Scope) -> None:
        root.norm("model.norm", "output_norm", root.config["hidden_size"])

    def take_draft(self, block: Scope) -> None:
        """Only if it `has_draft`."""
        raise NotImplementedError

    def take_table(self, inventory: Inventory, keys: Metadata) -> tuple[FileTensor | None, dict[str, list[int]]]:
        """An n-gram table, and its hash's constants by their Hugging Face names."""
        return None, {}


@cache
def families() -> tuple[Family, ...]:
    names = (module.name for module in pkgutil.iter_modules(models.__path__) if not module.ispkg)
    return tuple(importlib.import_module(f"{models.__name__}.{name}").FAMILY for name in names)


def gguf_families() -> dict[str, GgufFamily]:
    return {family.architecture: family for family in families() if isinstance(family, GgufFamily)}


def splittings() -> dict[str, Splitting]:
    return {name: each for family in gguf_families().values() for name, each in family.splittings.items()}
