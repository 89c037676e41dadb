"""What is quantized in a model's safetensors, and so is read by Strata and not by vLLM."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from strata_kernels.quants.types import BY_NAME, F8_E4M3, ending_bytes
from strata_placement.model import Weights
from strata_vllm.errors import StrataError
from strata_vllm.formats.gguf.header import DOWNLOAD_AGAIN, FileTensor
from strata_vllm.formats.gguf.weights import Weight
from strata_vllm.formats.hf_config import Config, read_geometry
from strata_vllm.formats.quantized import UNUSED_SCALES, Recipe, find_matrices, lacking_format, require_scales
from strata_vllm.formats.quoting import quote
from strata_vllm.formats.safetensors import EXPERT, FLOATS, LAYER, USE_ANOTHER
from strata_vllm.formats.scaling import Scaling, Stored
from strata_vllm.formats.stacked_experts import Stack, find_stacks, take_stacked
from strata_vllm.models.common.family import Family
from strata_vllm.models.common.summing import Sizes

Experts = tuple[tuple[FileTensor, ...], ...]  # a layer's: gate, up and down, each by expert

_USUAL_NAMES, _MIXTRALS_NAMES = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
_EXPERT_MATRIX = re.compile(rf"(.*\.experts)\.\d+\.({'|'.join(_USUAL_NAMES + _MIXTRALS_NAMES)})\.weight")
# vLLM holds the rest as floats, such as routers. Latent attention multiplies by halves of kv_b_proj, as floats too.
_PACKABLE = re.compile(r"(?:(?<!kv_b)_proj(?:_[a-z]+|_with_mqa)?|^lm_head)\.weight$")
_TABLE = re.compile(r"(.*\.ngram_embedding)\.(?:shard_(\d{1,9})\.)?weight")
_TOWER = re.compile(r"(?:^|\.)visual\.")


@dataclass(frozen=True, eq=False)
class QuantizedModel:
    dense: dict[str, Weight]  # every matrix, also of floats, since a layer may stack both kinds; by `plain_name`
    quantized: dict[str, Weight]  # those that are, by the names that vLLM's loaders know
    experts: dict[tuple[bool, int], Experts]  # by whether it is the draft's, and the layer
    withheld: frozenset[str]  # the tensors that vLLM is not given
    ngram_table: tuple[FileTensor, ...]  # its shards, if it is quantized

    @property
    def sizes(self) -> Sizes:
        sizes = {name: Weights(each.loaded_bytes, math.prod(each.shape)) for name, each in self.quantized.items()}
        for layer in self.experts.values():
            each = sum(own[0].num_bytes + ending_bytes(own[0].shape[0], *endings_of(layer)) for own in layer)
            count = sum(math.prod(own[0].shape) for own in layer)
            sizes[layer[0][0].name] = Weights(len(layer[0]) * each, len(layer[0]) * count)
        return sizes


def endings_of(layer: Experts) -> tuple[bool, bool]:
    """Whether its matrices have factors, and biases."""
    scalings = [own[0].scaling or Scaling() for own in layer]
    return any(each.factor for each in scalings), any(each.biases for each in scalings)


def plain_name(name: str) -> str:
    """The same for a checkpoint's tensor and for vLLM's module, which nest the text model and number a draft apart."""
    return re.sub(r"^mtp\.layers\.\d+", "mtp.layers.0", re.sub(r"^(?:model\.|language_model\.)*", "", name))


def read_quantized(
    folder: Path, tensors: dict[str, Stored], recipe: Recipe | None, family: Family, config: Config
) -> QuantizedModel | None:
    """None if all is floats, in rows. ModelOpt's older checkpoints state no `recipe`."""
    if family.interleaves_experts:
        return _read_interleaved(folder, tensors, config, config.get(family.width_key))
    # Small integer tables, such as a hash router's, are not quantized weights.
    coded = [
        each
        for name, each in tensors.items()
        if each.dtype not in (*FLOATS, "I64") and (name.endswith(("weight", "weight_packed")) or EXPERT.search(name))
    ]
    rest = dict(tensors)
    stacked = _take_stacks(folder, rest, config, recipe or Recipe())
    apart = tensors.keys() - rest.keys()
    if not (coded or recipe):
        return QuantizedModel({}, {}, _by_layer(stacked, tensors), frozenset(apart), ()) if stacked else None
    table = _fp8_table(tensors)
    apart |= {name for name in tensors if name.rpartition(".")[2] in UNUSED_SCALES or _TOWER.search(name)}
    apart |= {each.name for shard in table for each in (shard, shard.scaling and shard.scaling.factor) if each}
    rest = {name: each for name, each in tensors.items() if name not in apart}
    matrices, used = find_matrices(rest, recipe or Recipe())
    if stray := next((each for each in coded if each.name in rest and each.name not in used), None):
        raise lacking_format(stray)
    experts = _by_layer(stacked + _take_experts(folder, matrices, rest, config, config.get(family.width_key)), tensors)

    def weight(name: str, matrix: FileTensor) -> Weight:
        is_tied = name.endswith("lm_head.weight") and config.get("tie_word_embeddings", False)
        is_packable = _PACKABLE.search(plain := plain_name(name)) and not family.needs_floats(plain, config)
        return Weight(matrix.shape, (matrix,), bool(is_packable) and not is_tied)

    quantized = {name: weight(name, matrix) for name, matrix in matrices.items()}
    floats = {
        name: weight(name, FileTensor(name, each.path, each.offset, each.shape, BY_NAME[each.dtype]))
        for name, each in rest.items()
        if name not in used and each.dtype in FLOATS and len(each.shape) == 2 and not EXPERT.search(name)
    }
    dense = {plain_name(name): each for name, each in (floats | quantized).items()}
    return QuantizedModel(dense, quantized, experts, frozenset(used | apart), table)


def _read_interleaved(folder: Path, tensors: dict[str, Stored], config: Config, width: object) -> QuantizedModel:
    """Strata reads such experts even as floats. All else must be floats."""
    geometry, rest = read_geometry(config, folder), dict(tensors)
    if type(width) is not int or width <= 0:
        raise StrataError(f"{folder}: config.json gives {quote(width)} for the experts' width. {DOWNLOAD_AGAIN}")
    if other := next((each for name, each in rest.items() if _is_other_layout(name, each)), None):
        raise lacking_format(other)
    experts = dict[tuple[bool, int], Experts]()
    for layer in geometry.expert_layers:
        stack = Stack(f"model.layers.{layer}.mlp.experts", width, is_interleaved=True)
        experts[False, layer] = take_stacked(folder, rest, stack, geometry.num_experts, geometry.hidden_size)
    if stray := next((each for name, each in rest.items() if EXPERT.search(name)), None):
        raise lacking_format(stray)
    return QuantizedModel({}, {}, experts, frozenset(tensors.keys() - rest.keys()), ())


def _take_stacks(folder: Path, tensors: dict[str, Stored], config: Config, recipe: Recipe) -> list[Experts]:
    """They are removed from `tensors`."""
    geometry = read_geometry(config, folder)
    stacks = [each for each in find_stacks(tensors, geometry.hidden_size) if LAYER.search(each.block)]
    return [
        take_stacked(folder, tensors, each, geometry.num_experts, geometry.hidden_size, recipe.tile) for each in stacks
    ]


def _by_layer(blocks: Iterable[Experts], tensors: dict[str, Stored]) -> dict[tuple[bool, int], Experts]:
    experts = dict[tuple[bool, int], Experts]()
    for block in blocks:
        name = block[0][0].name
        key = plain_name(name).startswith("mtp."), int(LAYER.findall(name)[0])
        if key in experts:
            raise lacking_format(tensors[name])
        experts[key] = block
    return experts


def _is_other_layout(name: str, tensor: Stored) -> bool:
    return name.endswith(".weight") if EXPERT.search(name) else tensor.dtype not in FLOATS


def _fp8_table(tensors: dict[str, Stored]) -> tuple[FileTensor, ...]:
    """An n-gram table's shards, in order, if it is quantized. They share one scale."""
    matches = [match for name in tensors if "ngram" in name and (match := _TABLE.fullmatch(name))]
    shards = [tensors[match[0]] for match in sorted(matches, key=lambda match: int(match[2] or 0))]
    if all(shard.dtype in FLOATS for shard in shards):
        return ()
    first, table = shards[0], matches[0][1]
    for shard in shards:
        is_of_bytes = shard.dtype == "F8_E4M3" and len(shard.shape) == 2 and shard.size > 0
        if not is_of_bytes or shard.shape[1] % F8_E4M3.block_weights or not shard.name.startswith(table):
            raise lacking_format(shard)
        is_short_last = shard is shards[-1] and shard.shape[1] == first.shape[1] and shard.size < first.size
        if shard.shape != first.shape and not is_short_last:
            raise StrataError(
                f"{shard.path}: tensor {quote(shard.name)} has shape {shard.shape}, but the table's first shard has "
                f"{first.shape}. {DOWNLOAD_AGAIN}"
            )
    if not (scale := tensors.get(f"{table}.weight_scale")):
        raise StrataError(
            f"{first.path}: tensor {quote(first.name)} is F8_E4M3, but the model lacks its scale, "
            f"{quote(f'{table}.weight_scale')}. {DOWNLOAD_AGAIN}"
        )
    require_scales(scale, FLOATS, (1,), ())
    return tuple(FileTensor(each.name, each.path, each.offset, each.shape, F8_E4M3, Scaling(scale)) for each in shards)


def _take_experts(
    folder: Path, matrices: dict[str, FileTensor], tensors: dict[str, Stored], config: Config, width: object
) -> list[Experts]:
    """They are removed from `matrices`. With no `width` from the config, a layer's first matrix gives it."""
    blocks, geometry = defaultdict[str, dict[str, FileTensor]](dict), read_geometry(config, folder)
    for name in [name for name in matrices if EXPERT.search(name)]:
        if not ((match := _EXPERT_MATRIX.fullmatch(name)) and LAYER.search(name)):
            raise lacking_format(tensors[matrices[name].name])
        blocks[match[1]][name] = matrices.pop(name)

    def take(block: str, projection: str, shape: tuple[object, object]) -> tuple[FileTensor, ...]:
        taken: list[FileTensor] = []
        for name in (f"{block}.{expert}.{projection}.weight" for expert in range(geometry.num_experts)):
            if not (matrix := blocks[block].pop(name, None)) and name not in tensors:
                raise StrataError(f"{folder} lacks the tensor {quote(name)}. {DOWNLOAD_AGAIN}")
            if not matrix or (taken and matrix.qtype != taken[0].qtype):
                raise StrataError(f"{folder}: {quote(name)} is not quantized as its layer's others are. {USE_ANOTHER}")
            if matrix.shape != shape or matrix.shape[0] % 16:
                raise StrataError(
                    f"{matrix.path}: tensor {quote(matrix.name)} has the weights of a {matrix.shape} matrix, but "
                    f"config.json implies {quote(shape)}. {DOWNLOAD_AGAIN}"
                )
            taken.append(matrix)
        return tuple(taken)

    experts, hidden = list[Experts](), geometry.hidden_size
    for block, left in blocks.items():
        name, first = next(iter(left.items()))
        names = _MIXTRALS_NAMES if name.split(".")[-2] in _MIXTRALS_NAMES else _USUAL_NAMES
        own_width = width or math.prod(first.shape) // hidden
        shapes = (own_width, hidden), (own_width, hidden), (hidden, own_width)
        experts.append(tuple(take(block, *each) for each in zip(names, shapes, strict=True)))
        if left:
            raise StrataError(
                f"{folder} has {quote(min(left))}, an expert more than config.json gives. {DOWNLOAD_AGAIN}"
            )
    return experts
