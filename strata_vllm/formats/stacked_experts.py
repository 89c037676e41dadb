"""Experts that safetensors hold as one tensor for a layer, unless as plain rows of floats, which vLLM reads."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from strata_kernels.quants.types import BY_NAME, MXFP4, QuantType
from strata_vllm.errors import StrataError
from strata_vllm.formats.gguf.header import DOWNLOAD_AGAIN, FileTensor
from strata_vllm.formats.quantized import (
    UNUSED_SCALES,
    USUAL_TILE,
    fp8_type,
    lacking_format,
    lacking_scales,
    require_scales,
)
from strata_vllm.formats.quoting import quote
from strata_vllm.formats.safetensors import FLOATS
from strata_vllm.formats.scaling import Scaling, Stored

Matrices = tuple[FileTensor, ...]  # by expert


class Stack(NamedTuple):
    """A layer's `gate_up_proj` and `down_proj`."""

    block: str  # what their names begin with
    width: int
    is_transposed: bool = True
    is_interleaved: bool = False  # such experts have biases, and may be MXFP4 in rows


def find_stacks(tensors: dict[str, Stored], hidden: int) -> Iterator[Stack]:
    """Either tensor may be square, but not both, so together they tell which way round they are."""
    for name, down in tensors.items():
        if name.endswith(".experts.down_proj") and len(down.shape) == 3:
            block, (_, rows, columns) = name.removesuffix(".down_proj"), down.shape
            gate_up = tensors.get(f"{block}.gate_up_proj", down)
            is_transposed = columns == hidden and (rows != hidden or gate_up.shape[1:2] == (hidden,))
            if down.dtype == "F8_E4M3" or (down.dtype in FLOATS and is_transposed):
                yield Stack(block, rows if is_transposed else columns, is_transposed)


def take_stacked(
    folder: Path,
    tensors: dict[str, Stored],
    stack: Stack,
    num_experts: int,
    hidden: int,
    tile: tuple[int, int] = USUAL_TILE,
) -> tuple[Matrices, Matrices, Matrices]:
    """Gate, up and down. Their tensors are removed from `tensors`."""
    if not stack.width or stack.width % 32 or hidden % 32:
        raise StrataError(
            f"{folder}: an expert is {stack.width} by {hidden}, and Strata needs multiples of 32. "
            "Serve it without --plugin strata."
        )
    reader = _Reader(folder, tensors, stack, num_experts, tile)
    parts = ("EVEN_ROWS", "ODD_ROWS") if stack.is_interleaved else ("FIRST_HALF", "SECOND_HALF")
    gate, up = reader.matrices(f"{stack.block}.gate_up_proj", stack.width, hidden, parts)
    (down,) = reader.matrices(f"{stack.block}.down_proj", hidden, stack.width, ("WHOLE",))
    if stray := next((each for name, each in tensors.items() if name.startswith(f"{stack.block}.")), None):
        raise lacking_format(stray)
    return gate, up, down


class _Reader(NamedTuple):
    folder: Path
    tensors: dict[str, Stored]
    stack: Stack
    num_experts: int
    tile: tuple[int, int]

    def matrices(self, name: str, rows: int, columns: int, parts: tuple[str, ...]) -> list[Matrices]:
        all_rows = rows * len(parts)
        weights, qtype, scaling = self._weights(name, all_rows, columns)
        biases = self._take(f"{name}_bias", FLOATS, all_rows) if self.stack.is_interleaved else None

        def matrix(expert: int, part: str) -> FileTensor:
            own = scaling._replace(scales=_own(scaling.scales, expert), biases=_own(biases, expert), part=part)
            return FileTensor(weights.name, weights.path, weights.item(expert).offset, (rows, columns), qtype, own)

        return [tuple(matrix(expert, part) for expert in range(self.num_experts)) for part in parts]

    def _weights(self, name: str, rows: int, columns: int) -> tuple[Stored, QuantType, Scaling]:
        stack = self.stack
        if stack.is_interleaved and name not in self.tensors:
            codes = self._take(f"{name}_blocks", ("U8",), rows, columns // 32, 16)
            return codes, MXFP4, Scaling(scales=self._take(f"{name}_scales", ("U8", "F8_E8M0"), rows, columns // 32))
        dtypes = (FLOATS if stack.is_transposed else ()) + (() if stack.is_interleaved else ("F8_E4M3",))
        weights = self._take(name, dtypes, *self._as_stored(rows, columns))
        if weights.dtype in FLOATS:
            return weights, BY_NAME[weights.dtype], Scaling(is_transposed=True)
        scaling = self._fp8_scaling(weights, rows, columns)
        return weights, fp8_type(weights, columns, scaling.tile), scaling

    def _fp8_scaling(self, codes: Stored, rows: int, columns: int) -> Scaling:
        """A scale for each tile, for each expert, or for them all."""
        names = f"{codes.name}_scale_inv", f"{codes.name}_weight_scale"  # transformers' name, and ModelOpt's
        if not (scales := next((self.tensors.pop(name) for name in names if name in self.tensors), None)):
            raise lacking_scales(codes, names[0])
        for leaf in UNUSED_SCALES:
            self.tensors.pop(f"{codes.name}_{leaf}", None)
        tiles = self._as_stored(math.ceil(rows / self.tile[0]), math.ceil(columns / self.tile[1]))
        require_scales(scales, FLOATS, (self.num_experts, *tiles), (self.num_experts, 1, 1), (1,), ())
        tile = self.tile if scales.shape[1:] == tiles else (rows, columns)
        return Scaling(scales=scales, tile=tile, is_transposed=self.stack.is_transposed)

    def _as_stored(self, rows: int, columns: int) -> tuple[int, int]:
        return (columns, rows) if self.stack.is_transposed else (rows, columns)

    def _take(self, name: str, dtypes: tuple[str, ...], *shape: int) -> Stored:
        if not (tensor := self.tensors.pop(name, None)):
            raise StrataError(f"{self.folder} lacks the tensor {quote(name)}. {DOWNLOAD_AGAIN}")
        require_scales(tensor, dtypes, (self.num_experts, *shape))
        return tensor


def _own(tensor: Stored | None, expert: int) -> Stored | None:
    """One number serves every expert."""
    return tensor.item(expert) if tensor and tensor.size > 1 else tensor
