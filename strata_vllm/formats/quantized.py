"""Quantized safetensors. A matrix's tensors say how it is stored, and config.json only what they cannot."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from strata_kernels.quants.types import FP8, MXFP4, NVFP4, QuantType
from strata_vllm.errors import StrataError
from strata_vllm.formats.gguf.header import DOWNLOAD_AGAIN, FileTensor
from strata_vllm.formats.hf_config import Config
from strata_vllm.formats.quoting import quote
from strata_vllm.formats.safetensors import FLOATS, USE_ANOTHER
from strata_vllm.formats.scaling import Scaling, Stored

USUAL_TILE = 128, 128
_METHODS = ("modelopt", "modelopt_fp4", "modelopt_mixed", "fp8", "compressed-tensors", "compressed_tensors")
_MODELOPT = ("NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "FP8_BLOCK_SCALES")
_COMPRESSED = ("nvfp4-pack-quantized", "mxfp4-pack-quantized", "float-quantized", "naive-quantized", "mixed-precision")
# Activations and KV are not quantized to the checkpoint's recipe, so their scales have no use.
UNUSED_SCALES = (
    "input_scale",
    "input_global_scale",
    "activation_scale",
    "output_scale",
    "q_scale",
    "k_scale",
    "v_scale",
    "kv_scale",
)
_BIASES = ("bias", "e_score_correction_bias", "expert_bias")  # a layer's or a router's, which vLLM loads
_SCALES = ("weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale")


class Recipe(NamedTuple):
    tile: tuple[int, int] = USUAL_TILE  # of FP8 in blocks. The scales' shape leaves it open at a ragged edge.


def read_recipe(outer: Config, text: Config, place: object, is_interleaved: bool = False) -> Recipe | None:
    """None if the config states no quantization. Raises StrataError for one that Strata lacks."""
    keys = "quantization_config", "compression_config", "quantization"  # MLX writes the last
    if not (given := next((config[key] for config in (outer, text) for key in keys if config.get(key)), None)):
        return None
    is_own = is_interleaved and isinstance(given, dict) and given.get("quant_method") == "mxfp4"
    if not is_own and (lacking := next(_lacking(given), None)):
        raise StrataError(f"{place} is quantized in a format that Strata lacks: {quote(lacking)}. {USE_ANOTHER}")
    stated = (given.get("weight_block_size"), *(weights.get("block_structure") for weights in _weights_of(given)))
    tile, *others = [each for each in stated if each] or [list(USUAL_TILE)]
    is_pair = isinstance(tile, list) and len(tile) == 2 and all(type(n) is int and 0 < n < 1 << 31 for n in tile)
    if not is_pair or any(other != tile for other in others):
        raise StrataError(
            f"{place}: config.json gives {quote([tile, *others])} for the size of FP8's blocks, which must be one pair "
            f"of positive integers. {USE_ANOTHER}"
        )
    return Recipe((tile[0], tile[1]))


def _members(config: Config, key: str) -> list[Config]:
    group = config.get(key)
    return [each for each in group.values() if isinstance(each, dict)] if isinstance(group, dict) else []


def _weights_of(given: Config) -> list[Config]:
    return [group["weights"] for group in _members(given, "config_groups") if isinstance(group.get("weights"), dict)]


def _lacking(given: Any) -> Iterator[Any]:
    """What Strata cannot follow, by its name."""
    if not isinstance(given, dict):
        yield given
        return
    method = str(given.get("quant_method", "modelopt" if "quant_algo" in given else "")).lower()
    if method not in _METHODS:
        yield given.get("quant_method") or given
    for each in (given, *_members(given, "quantized_layers")):
        if (algorithm := each.get("quant_algo")) and str(algorithm).upper() not in (*_MODELOPT, "MIXED_PRECISION"):
            yield algorithm
    if method.startswith("compressed"):
        formats = (each.get("format") for each in (given, *_members(given, "config_groups")))
        yield from (each for each in formats if each and each not in _COMPRESSED)
        yield from (f"{each.get('type')} weights" for each in _weights_of(given) if each.get("type") != "float")
        if given.get("transform_config"):
            yield "rotated weights (transform_config)"


def find_matrices(tensors: dict[str, Stored], recipe: Recipe) -> tuple[dict[str, FileTensor], set[str]]:
    """The quantized matrices, each named `MODULE.weight`, and the names of all tensors that belong to them."""
    modules: dict[str, dict[str, Stored]] = defaultdict(dict)
    for name, tensor in tensors.items():
        module, _, leaf = name.rpartition(".")
        modules[module][leaf] = tensor
    matrices, used = {}, set()
    for module, own in modules.items():
        codes = own.get("weight_packed") or own.get("weight")
        if codes and (codes.dtype not in FLOATS or "weight_packed" in own):
            used |= {tensor.name for leaf, tensor in own.items() if leaf not in _BIASES}
            matrices[f"{module}.weight"] = _Module(module, codes, own).matrix(recipe)
        elif stray := next((own[leaf] for leaf in _SCALES if leaf in own), None):
            raise StrataError(f"{stray.path}: tensor {quote(stray.name)} scales no quantized weight. {DOWNLOAD_AGAIN}")
    return matrices, used


class _Module:
    """Each of its tensors is taken once. One that is left over could change the answers."""

    def __init__(self, name: str, codes: Stored, tensors: dict[str, Stored]) -> None:
        self._name, self._codes = name, codes
        self._left = {leaf: each for leaf, each in tensors.items() if each is not codes}

    def matrix(self, recipe: Recipe) -> FileTensor:
        codes = self._codes
        if codes.dtype not in ("U8", "F8_E4M3") or len(codes.shape) != 2 or not codes.size:
            raise lacking_format(codes)
        matrix = self._fp4() if codes.dtype == "U8" else self._fp8(recipe.tile)
        for leaf, tensor in self._left.items():
            if leaf not in (*UNUSED_SCALES, *_BIASES):
                raise StrataError(
                    f"{tensor.path} has a tensor that Strata has no place for: {quote(tensor.name)}. Ignoring it could "
                    f"change the answers. {USE_ANOTHER}"
                )
        return matrix

    def _fp4(self) -> FileTensor:
        codes, scales = self._codes, self._left.get("weight_scale")
        shape, is_compressed = (codes.shape[0], 2 * codes.shape[1]), codes.name.endswith("_packed")
        is_mx = is_compressed and scales is not None and scales.dtype in ("U8", "F8_E8M0")
        qtype = MXFP4 if is_mx else NVFP4
        _require_whole_blocks(codes, shape[1], qtype.block_weights)
        if is_mx:
            scaling = Scaling(scales=self._take("weight_scale", ("U8", "F8_E8M0"), (shape[0], shape[1] // 32)))
        else:
            scales = self._take("weight_scale", ("F8_E4M3",), (shape[0], shape[1] // 16))
            factor = self._take("weight_global_scale" if is_compressed else "weight_scale_2", ("F32",), (), (1,))
            scaling = Scaling(factor, is_compressed, scales)
        return FileTensor(codes.name, codes.path, codes.offset, shape, qtype, scaling)

    def _fp8(self, tile: tuple[int, int]) -> FileTensor:
        codes, (rows, columns) = self._codes, self._codes.shape
        down, across = math.ceil(rows / tile[0]), math.ceil(columns / tile[1])
        tiles: dict[tuple[int, ...], tuple[int, int]] = {(down, across): tile, (down, 1, across, 1): tile}
        leaf = "weight_scale" if "weight_scale" in self._left else "weight_scale_inv"  # both multiply
        if leaf == "weight_scale":
            tiles |= dict.fromkeys([(rows, 1), (rows,)], (1, columns))
        tiles |= dict.fromkeys([(), (1,)], (rows, columns))
        scales = self._take(leaf, FLOATS, *tiles)
        scaling = Scaling(scales=scales, tile=tiles[scales.shape])
        qtype = fp8_type(codes, columns, scaling.tile)
        return FileTensor(codes.name, codes.path, codes.offset, codes.shape, qtype, scaling)

    def _take(self, leaf: str, dtypes: tuple[str, ...], *shapes: tuple[int, ...]) -> Stored:
        if not (tensor := self._left.pop(leaf, None)):
            raise lacking_scales(self._codes, f"{self._name}.{leaf}")
        require_scales(tensor, dtypes, *shapes)
        return tensor


def fp8_type(codes: Stored, columns: int, tile: tuple[int, int]) -> QuantType:
    """The one with the longest blocks that each lie within a tile."""
    sharing = columns if tile[1] >= columns else math.gcd(columns, tile[1])
    _require_whole_blocks(codes, sharing, FP8[-1].block_weights)
    return next(qtype for qtype in FP8 if sharing % qtype.block_weights == 0)


def _require_whole_blocks(codes: Stored, columns: int, block_weights: int) -> None:
    if columns % block_weights:
        raise StrataError(
            f"{codes.path}: tensor {quote(codes.name)} comes in runs of {columns} weights, and Strata needs a multiple "
            f"of {block_weights}. Use the model's BF16 safetensors."
        )


def lacking_scales(codes: Stored, name: str) -> StrataError:
    return StrataError(
        f"{codes.path}: tensor {quote(codes.name)} is {codes.dtype}, but the model lacks its scales, {quote(name)}. "
        f"{DOWNLOAD_AGAIN}"
    )


def require_scales(tensor: Stored, dtypes: tuple[str, ...], *shapes: tuple[int, ...]) -> None:
    if tensor.dtype not in dtypes or tensor.shape not in shapes:
        raise StrataError(
            f"{tensor.path}: tensor {quote(tensor.name)} is {tensor.dtype} of shape {quote(tensor.shape)}, but its "
            f"weights need {' or '.join(dtypes)} of shape {shapes[0]}. {DOWNLOAD_AGAIN}"
        )


def lacking_format(tensor: Stored) -> StrataError:
    return StrataError(
        f"{tensor.path} is quantized in a format that Strata lacks: tensor {quote(tensor.name)} is {tensor.dtype} of "
        f"shape {quote(tensor.shape)}. {USE_ANOTHER}"
    )
