"""A vision tower, checked from the headers of an mmproj GGUF or of the model's safetensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from strata_kernels.quants.types import BY_NAME
from strata_vllm.errors import StrataError
from strata_vllm.formats.gguf.header import DOWNLOAD_AGAIN, FileTensor
from strata_vllm.formats.gguf.inventory import Inventory
from strata_vllm.formats.gguf.metadata import Metadata
from strata_vllm.formats.gguf.shards import Shards
from strata_vllm.formats.gguf.weights import Weight
from strata_vllm.formats.held_files import HeldPath
from strata_vllm.formats.hf_config import read_json
from strata_vllm.formats.quoting import quote
from strata_vllm.formats.safetensors import FLOATS, read_tensors
from strata_vllm.spec.pictures import DEFAULT_TOKENS, Channels

if TYPE_CHECKING:
    from strata_vllm.models.common.gguf_model import GgufModel

ROWS = 2048  # patches that are computed at a time. It bounds the scratch, and how long one kernel runs.
_PREFIX = "model.visual."
_OWN_FILE = "Give this model's own mmproj-*.gguf file."
_Share = Annotated[float, Field(gt=0, le=1)]
_CHANNELS = TypeAdapter(tuple[_Share, _Share, _Share])
_USUAL_CHANNELS = (0.5, 0.5, 0.5)


class Sight(NamedTuple):
    """What a family says of its pictures."""

    projector: str  # clip.projector_type
    marks: tuple[str, str, str]  # the tokens before a picture, in it, and after it


class TowerShape(BaseModel):
    """The names are those of vision_config. A field with one value is one in which no published tower differs."""

    model_config = ConfigDict(strict=True, frozen=True)

    depth: int = Field(gt=0, le=256)
    hidden_size: int = Field(gt=0, le=16384)
    intermediate_size: int = Field(gt=0, le=65536)
    num_heads: int = Field(gt=0, le=256)
    out_hidden_size: int = Field(gt=0, le=65536)
    num_position_embeddings: int = Field(gt=0, le=65536)
    patch_size: int = Field(gt=0, le=32)
    spatial_merge_size: Literal[2] = 2
    temporal_patch_size: Literal[2] = 2
    in_channels: Literal[3] = 3
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    deepstack_visual_indexes: list[int] | None = Field(default=None, max_length=0)
    rope_parameters: dict[Literal["rope_type", "rope_theta"], Literal["axial", 10000.0]] | None = None  # type: ignore[valid-type]

    @property
    def token_patches(self) -> int:
        return self.spatial_merge_size**2

    @property
    def token_pixels(self) -> int:
        return self.patch_size * self.spatial_merge_size

    @property
    def table_side(self) -> int:
        return math.isqrt(self.num_position_embeddings)

    def loan(self, num_tokens: int) -> int:
        """The VRAM that reading pictures of so many tokens borrows. One block's weights are there at a time."""
        hidden, merged = self.hidden_size, self.hidden_size * self.token_patches
        block, merger = hidden * (4 * hidden + 2 * self.intermediate_size), merged * (merged + self.out_hidden_size)
        # The residual and the positions in 32 bits, q, k and v in 16, and the rotation's table.
        patch_bytes = (4 + 4 + 6) * hidden + 16 * hidden // self.num_heads
        scratch = ROWS * (4 * self.intermediate_size + 32 * hidden + 36 * self.patch_size**2)
        return num_tokens * self.token_patches * patch_bytes + scratch + 4 * max(block, merger)


@dataclass(frozen=True, eq=False)
class Tower:
    paths: tuple[HeldPath, ...]
    shape: TowerShape
    weights: dict[str, Weight] = field(repr=False)  # by HF parameter name, from "model.visual."
    mean: Channels
    deviation: Channels
    most_tokens: int = DEFAULT_TOKENS  # of a picture


def read_gguf_tower(model: GgufModel, shards: Shards) -> Tower:
    """Raises StrataError if the file is damaged, or is no tower for this model."""
    metadata, sight = Metadata(shards.paths[0], shards.metadata), model.family.sight
    assert sight is not None

    def mismatch(difference: str) -> StrataError:
        return StrataError(f"{metadata.path} is not the tower of {model.paths[0].name}: {difference}. {_OWN_FILE}")

    if (architecture := metadata.text("general.architecture")) != "clip":
        raise mismatch(f"its architecture is {quote(architecture)}, not 'clip'")
    keys = metadata.under("clip.vision")
    if (projector := metadata.text("clip.projector_type", keys.text("projector_type", ""))) != sight.projector:
        raise mismatch(f"its projector is {quote(projector)}, not {quote(sight.projector)}")
    if (width := keys.integer("projection_dim")) != model.config["hidden_size"]:
        raise mismatch(f"its projection_dim is {width}, not {model.config['hidden_size']}")
    if "is_deepstack_layers" in keys and any(keys.array("is_deepstack_layers", bool)):
        raise mismatch("it has deepstack layers")
    if lacking := [mark for mark in sight.marks if mark not in model.vocabulary.tokens]:
        raise mismatch(f"the model has no token {quote(lacking[0])}")
    if not metadata.flag("clip.use_gelu", False):
        raise metadata.unsupported("clip.use_gelu", "computes this tower with GELU")
    image_size, patch_size = keys.multiple_and_divisor("image_size", "patch_size")
    shape = _checked_shape(metadata.path, {
        "depth": keys.integer("block_count"), "hidden_size": keys.integer("embedding_length"),
        "intermediate_size": keys.integer("feed_forward_length"), "num_heads": keys.integer("attention.head_count"),
        "out_hidden_size": width, "num_position_embeddings": (image_size // patch_size) ** 2, "patch_size": patch_size,
        "spatial_merge_size": keys.integer("spatial_merge_size", 2),
    })  # fmt: skip
    inventory, kernel = Inventory(metadata.path, shards.tensors), (shape.hidden_size, 3, patch_size, patch_size)
    weights = {name: Weight(size, (inventory.take(source, size),)) for name, source, size in _tensors(shape)}
    frames = tuple(inventory.take(f"v.patch_embd.weight{ending}", kernel) for ending in ("", ".1"))
    inventory.check_empty()
    weights |= _still_patches(shape, frames, lambda values: values.unflatten(0, (2, -1)).sum(0))
    return Tower(shards.paths, shape, weights, *_colours(metadata.path, metadata.values, keys.prefix))


def read_safetensors_tower(files: tuple[HeldPath, ...], hidden_size: int) -> Tower | None:
    """`files` are config.json and then the safetensors. None if they hold no tower."""
    folder, given = files[0].parent, read_json(files[0]).get("vision_config")
    stored = {name: each for file in files[1:] for name, each in read_tensors(file).items() if name.startswith(_PREFIX)}
    if not (stored and isinstance(given, dict)):
        return None
    shape = _checked_shape(files[0], given)
    if shape.out_hidden_size != hidden_size:
        raise StrataError(f"{files[0]}: the tower's out_hidden_size must be {hidden_size}. {DOWNLOAD_AGAIN}")
    if coded := next((each for each in stored.values() if each.dtype not in FLOATS), None):
        raise StrataError(
            f"{folder}: tensor {quote(coded.name)} is {coded.dtype}, but in safetensors Strata reads only a tower of "
            "floats. Use a checkpoint that leaves the tower unquantized."
        )
    tensors = {name: FileTensor(name, it.path, it.offset, it.shape, BY_NAME[it.dtype]) for name, it in stored.items()}
    inventory, side = Inventory(folder, tensors), shape.patch_size
    weights = {name: Weight(size, (inventory.take(_PREFIX + name, size),)) for name, _, size in _tensors(shape)}
    kernel = inventory.take(f"{_PREFIX}patch_embed.proj.weight", (shape.hidden_size, 3, 2, side, side))
    inventory.check_empty()
    weights |= _still_patches(shape, (kernel,), lambda values: values.unflatten(1, (3, 2, -1)).sum(2))
    paths = tuple(file for file in files if any(each.path == file for each in stored.values()))
    return Tower(paths, shape, weights, *_processors_colours(folder))


def _checked_shape(place: Path, given: dict[str, Any]) -> TowerShape:
    try:
        shape = TowerShape.model_validate(given)
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        raise StrataError(
            f"{place}: Strata computes no tower whose {key} is {quote(given.get(key))}. Use the published model's."
        ) from error
    if shape.hidden_size % (8 * shape.num_heads):  # torch would hold the whole matrix of attention's scores
        raise StrataError(f"{place}: the size of the tower's heads must be a multiple of 8. {DOWNLOAD_AGAIN}")
    if shape.table_side**2 != shape.num_position_embeddings:
        raise StrataError(f"{place}: the tower's num_position_embeddings must be a square. {DOWNLOAD_AGAIN}")
    return shape


def _tensors(shape: TowerShape) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """The HF name, the GGUF name and the shape of all but the patches' kernel."""
    hidden, wide, merged = shape.hidden_size, shape.intermediate_size, shape.hidden_size * shape.token_patches
    block = (
        ("norm1", "ln1", (hidden,)), ("attn.qkv", "attn_qkv", (3 * hidden, hidden)),
        ("attn.proj", "attn_out", (hidden, hidden)), ("norm2", "ln2", (hidden,)),
        ("mlp.linear_fc1", "ffn_up", (wide, hidden)), ("mlp.linear_fc2", "ffn_down", (hidden, wide)),
    )  # fmt: skip
    modules = [
        (f"blocks.{i}.{name}", f"v.blk.{i}.{own}", size) for i in range(shape.depth) for name, own, size in block
    ]
    modules += [
        ("merger.norm", "v.post_ln", (hidden,)),
        ("merger.linear_fc1", "mm.0", (merged, merged)),
        ("merger.linear_fc2", "mm.2", (shape.out_hidden_size, merged)),
    ]
    yield "pos_embed.weight", "v.position_embd.weight", (shape.num_position_embeddings, hidden)
    yield "patch_embed.proj.bias", "v.patch_embd.bias", (hidden,)
    for name, source, size in modules:
        yield f"{name}.weight", f"{source}.weight", size
        yield f"{name}.bias", f"{source}.bias", size[:1]


def _still_patches(
    shape: TowerShape, parts: tuple[FileTensor, ...], add_frames: Callable[..., Any]
) -> dict[str, Weight]:
    """The kernel spans two frames of a video. A picture is both, so their halves add up to one matrix."""
    matrices = tuple(replace(part, shape=(part.shape[0], math.prod(part.shape[1:]))) for part in parts)
    size = shape.hidden_size, 3 * shape.patch_size**2
    return {"patch_embed.proj.weight": Weight(size, matrices, restore=add_frames)}


def _processors_colours(folder: Path) -> tuple[Channels, Channels]:
    for name, inner in (("processor_config.json", "image_processor"), ("preprocessor_config.json", None)):
        config = read_json(folder / name) if (folder / name).is_file() else None
        if isinstance(values := config.get(inner) if config and inner else config, dict):
            return _colours(folder / name, values)
    return _USUAL_CHANNELS, _USUAL_CHANNELS


def _colours(place: Path, values: dict[str, Any], prefix: str = "") -> tuple[Channels, Channels]:
    """The mean and the deviation by which pixels are normalized."""

    def channels(key: str) -> Channels:
        try:
            return _CHANNELS.validate_python(values.get(key, _USUAL_CHANNELS))
        except ValidationError as error:
            raise Metadata(place, values).invalid(key, "three numbers above 0 and up to 1") from error

    return channels(f"{prefix}image_mean"), channels(f"{prefix}image_std")
