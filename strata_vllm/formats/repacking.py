"""Reads a matrix whose scales lie apart, as the blocks that kernels take."""

import math
import os
import struct
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from strata_kernels.host.stored import PACKINGS, PARTS, SCALE_DTYPES, read_stored
from strata_kernels.native.structures import StoredMatrix
from strata_vllm.errors import StrataError
from strata_vllm.formats.gguf.header import DOWNLOAD_AGAIN, FileTensor
from strata_vllm.formats.quoting import quote
from strata_vllm.formats.scaling import ITEM_BYTES, Scaling

Descriptors = Mapping[Path, int]
_FLOAT_LAYOUTS = {"F32": "<f", "BF16": "<f", "F16": "<2xe"}


def files_of(tensors: Iterable[FileTensor]) -> set[Path]:
    files = set()
    for tensor in tensors:
        scaling = tensor.scaling or Scaling()
        files |= {each.path for each in (tensor, scaling.scales, scaling.factor, scaling.biases) if each}
    return files


@contextmanager
def opened(paths: Iterable[Path]) -> Iterator[Descriptors]:
    with ExitStack() as files:
        yield {path: files.enter_context(path.open("rb", buffering=0)).fileno() for path in paths}


def read_factor(tensor: FileTensor, fds: Descriptors) -> float:
    """What multiplies the whole matrix."""
    if not (tensor.scaling and (stored := tensor.scaling.factor)):
        return 1.0
    size, layout = ITEM_BYTES[stored.dtype], _FLOAT_LAYOUTS[stored.dtype]
    data = os.pread(fds[stored.path], size, stored.offset)  # a bfloat16 is the upper half of a float32
    (value,) = struct.unpack(layout, data.rjust(4, b"\0")) if len(data) == size else (math.nan,)
    factor = (1 / value if value else math.inf) if tensor.scaling.divides else value
    if not 0 <= factor < 1e30:
        raise StrataError(f"{stored.path}: tensor {quote(stored.name)} holds the scale {value}. {DOWNLOAD_AGAIN}")
    return factor


def describe(tensor: FileTensor, fds: Descriptors, factor: float | None = None) -> StoredMatrix:
    """For the C layer, which puts a `factor` after the blocks."""
    qtype, scaling, (rows, columns) = tensor.qtype, tensor.scaling or Scaling(), tensor.shape
    matrix = StoredMatrix(
        PACKINGS["IN_BLOCKS"], rows, columns, qtype.block_weights, qtype.block_bytes,
        fds[tensor.path], tensor.offset, tensor.num_bytes,
        factor is not None, int.from_bytes(struct.pack("<f", factor or 0), "little"),
    )  # fmt: skip
    if scales := scaling.scales:
        matrix.packing = PACKINGS["FP8_APART" if qtype.is_fp8 else f"{qtype.name}_APART"]
        matrix.num_bytes = rows * columns // (1 if qtype.is_fp8 else 2)
        matrix.scales_fd, matrix.scales_offset, matrix.scales_bytes = fds[scales.path], scales.offset, scales.num_bytes
        matrix.scale_dtype, (matrix.tile_rows, matrix.tile_columns) = SCALE_DTYPES.get(scales.dtype, 0), scaling.tile
    if scaling.is_transposed:
        matrix.packing = PACKINGS["TRANSPOSED_FP8" if qtype.is_fp8 else "TRANSPOSED"]
    if scaling.part != "WHOLE":
        matrix.part, matrix.num_bytes = PARTS[scaling.part], 2 * matrix.num_bytes
    if biases := scaling.biases:
        matrix.biases_fd, matrix.biases_offset, matrix.biases_bytes = fds[biases.path], biases.offset, biases.num_bytes
        matrix.bias_dtype = SCALE_DTYPES[biases.dtype]
    return matrix


def read_into(
    address: int, tensor: FileTensor, fds: Descriptors, factor: float | None = None, up_address: int = 0
) -> None:
    """The page cache's copy is dropped."""
    try:
        read_stored(describe(tensor, fds, factor), address, drops_cache=True, up_address=up_address)
    except OSError as error:
        raise StrataError(
            f"Cannot read tensor {quote(tensor.name)} from {tensor.path} ({error.strerror}). The file has been cut "
            "short, or its disk is failing. Check it, and start again."
        ) from error


def read_dense(tensor: FileTensor) -> torch.Tensor:
    """uint8 [rows, row bytes] of its `held_type`. With the factor in each block, rows can be cut and stacked freely."""
    blocks = torch.empty(tensor.num_bytes, dtype=torch.uint8, device="cpu").view(-1, tensor.qtype.block_bytes)
    with opened(files_of([tensor])) as fds:
        read_into(blocks.data_ptr(), tensor, fds)
        if tensor.held_type != tensor.qtype:
            factor = torch.tensor([read_factor(tensor, fds)], dtype=torch.float32, device="cpu").view(torch.uint8)
            blocks = torch.cat([blocks, factor.expand(len(blocks), -1)], dim=1)
    return blocks.view(tensor.shape[0], -1)
