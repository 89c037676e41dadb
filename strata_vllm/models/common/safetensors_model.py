"""A model in safetensors, checked and sized from the files' headers."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from strata_placement.model import Weights
from strata_vllm.errors import StrataError
from strata_vllm.formats.gguf.header import DOWNLOAD_AGAIN
from strata_vllm.formats.held_files import HeldPath, hold
from strata_vllm.formats.hf_config import EXPERT_COUNTS, Config, read_geometry, read_json
from strata_vllm.formats.quantized import Recipe, read_recipe
from strata_vllm.formats.quoting import quote, quote_all
from strata_vllm.formats.safetensors import (
    EXPERT,
    INDEX,
    LAYER,
    USE_ANOTHER,
    read_tensors,
    weight_files,
    weight_map,
)
from strata_vllm.models.common.checkpoint import Checkpoint, Draft
from strata_vllm.models.common.classes import class_of, is_listed, require_served
from strata_vllm.models.common.family import Family, families
from strata_vllm.models.common.quantized_model import read_quantized

_BYTES_PER_WEIGHT = 2  # F32 files are loaded as 16-bit too
_INHERITED = ("architectures", "tie_word_embeddings", "dtype", "torch_dtype")


def open_safetensors(folder: Path) -> Checkpoint:
    config_file = hold(folder / "config.json")
    read_config(config_file, folder)  # what it rules out is said before what the folder lacks
    names = [path.name for path in folder.iterdir() if path.is_file()]
    files = (config_file, *(hold(folder / name) for name in weight_files(folder, names, folder)))
    return describe_safetensors(files, weight_map(folder) if INDEX in names else ())


def read_config(file: Path, place: object) -> tuple[Config, Family, Recipe | None]:
    """The text model's config. A multimodal model nests it, and keeps a few of its fields outside."""
    outer = read_json(file)
    text = outer["text_config"] if isinstance(outer.get("text_config"), dict) else outer
    config = {key: outer[key] for key in _INHERITED if key in outer} | text
    name, model_type = class_of(outer), outer.get("model_type")
    known = [each for kind in (model_type, text.get("model_type")) for each in families() if kind in each.model_types]
    family = require_served(name, next(iter(known), None), place) if is_listed(name) or _has_experts(outer) else None
    if not isinstance(model_type, str) or not (known or "auto_map" in outer or _is_in_transformers(model_type)):
        raise StrataError(
            f"{place} has the unknown architecture {quote(model_type)} (model_type in config.json). "
            "Choose a mixture-of-experts model that transformers and vLLM know."
        )
    if not any(map(config.get, EXPERT_COUNTS)):
        raise StrataError(
            f"{place} is a dense model ({quote(model_type)}), with no experts for Strata to place. "
            "Serve it without --plugin strata, or choose a mixture-of-experts model."
        )
    family = family or require_served(name, next(iter(known), None), place)
    read_geometry(config, place)
    if key := next(family.unfollowed_fields(config), None):
        raise StrataError(
            f"{place}: {key} in config.json is {quote(config.get(key))}, which Strata cannot follow for {name}. "
            "Use the model with the config that it was published with, or serve it without --plugin strata."
        )
    with _advising(family):
        return config, family, read_recipe(outer, text, place, family.interleaves_experts)


@contextmanager
def _advising(family: Family) -> Iterator[None]:
    """A refusal of one format must name others that the family is read from."""
    try:
        yield
    except StrataError as error:
        raise StrataError(str(error).replace(USE_ANOTHER, f"Use the model's {family.good_formats}.")) from error


def describe_safetensors(files: tuple[HeldPath, ...], indexed: Iterable[str] = ()) -> Checkpoint:
    """`indexed` names the tensors that the folder's index lists."""
    folder = Path(files[0].parent)
    config, family, recipe = read_config(files[0], folder)
    tensors = {name: tensor for file in files[1:] for name, tensor in read_tensors(file).items()}
    if missing := [name for name in indexed if name not in tensors]:
        raise StrataError(f"{folder} lacks tensors that its index lists: {quote_all(missing)}. {DOWNLOAD_AGAIN}")
    with _advising(family):
        quantized = read_quantized(folder, tensors, recipe, family, config)
    floats = (tensor for name, tensor in tensors.items() if not (quantized and name in quantized.withheld))
    sizes = {tensor.name: Weights(_BYTES_PER_WEIGHT * tensor.size, tensor.size) for tensor in floats}
    sizes |= quantized.sizes if quantized else {}
    checkpoint = Checkpoint(folder, files, family, config, sizes, quantized=quantized)
    _check_experts(checkpoint)
    if lacking := family.lacking_tensor(config, tensors):
        raise StrataError(f"{folder} lacks the tensor {quote(lacking)}. {DOWNLOAD_AGAIN}")
    return checkpoint


def describe_safetensors_draft(checkpoint: Checkpoint) -> Draft | None:
    """None unless the model has exactly one MTP layer, with experts."""
    sizes = {name: size for name, size in checkpoint.sizes.items() if name.startswith("mtp.")}
    layers = {match[1] for name in sizes if (match := LAYER.search(name))}
    is_whole = layers == {"0"} and any(map(EXPERT.search, sizes))
    return Draft(checkpoint.path, sizes) if checkpoint.family.has_draft and is_whole else None


def _has_experts(outer: Config) -> bool:
    """Wrappers nest their language model under many names."""
    return bool(re.search(rf'"({"|".join(EXPERT_COUNTS)})": [1-9\[]', json.dumps(outer)))


def _is_in_transformers(model_type: str) -> bool:
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES  # it takes seconds

    return model_type in CONFIG_MAPPING_NAMES


def _check_experts(checkpoint: Checkpoint) -> None:
    """The loader would notice too, but only after the wait."""
    folder, spec, width = checkpoint.path, checkpoint.spec, checkpoint.config.get(checkpoint.family.width_key)
    if not spec.expert_layers:
        raise StrataError(f"{folder} holds no routed experts that Strata recognises. Give a whole model's folder.")
    if type(width) is not int:
        return
    expected = 3 * spec.num_experts * width * spec.hidden_size
    for layer in read_geometry(checkpoint.config, folder).expert_layers:
        if (count := spec.layers[layer].experts.count) != expected:
            raise StrataError(
                f"{folder}: layer {layer}'s experts have {count:,} weights, but config.json implies {expected:,}. "
                f"{DOWNLOAD_AGAIN}"
            )
