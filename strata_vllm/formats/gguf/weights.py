"""A Hugging Face parameter, read from the GGUF tensors that llama.cpp's converter made of it."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from strata_kernels.quants.types import QuantType
from strata_vllm.errors import StrataError
from strata_vllm.formats.gguf.header import I32, FileTensor
from strata_vllm.formats.quoting import quote

if TYPE_CHECKING:  # `strata plan` reads headers, and torch takes seconds to import
    import torch


@dataclass(frozen=True)
class Transposition:
    """After `skip` positions, the file has [batch, outer, inner, run] where HF has [batch, inner, outer, run]."""

    outer: int
    inner: int
    run: int = 1
    batch: int = 1
    skip: int = 0

    def sources(self) -> torch.Tensor:
        """For each HF position, the position in the file."""
        import torch

        grid = (self.batch, self.outer, self.inner, self.run)
        positions = torch.arange(self.skip + math.prod(grid), device="cpu")
        return torch.cat([positions[: self.skip], positions[self.skip :].view(grid).transpose(1, 2).flatten()])


@dataclass(frozen=True)
class Weight:
    """Every read returns fresh CPU tensors, whatever torch's default device is."""

    shape: tuple[int, ...]
    parts: tuple[FileTensor, ...]  # joined by rows; several only where nothing is reordered
    is_packable: bool = False  # whether its layer can compute from blocks
    rows: Transposition | None = None
    columns: Transposition | None = None
    restore: Callable[[torch.Tensor], torch.Tensor] | None = None  # undoes the converter's arithmetic
    is_float32: bool = False  # its layer holds it so, whatever the model's type

    @property
    def is_packed(self) -> bool:
        return self.is_packable and not all(part.qtype.is_float for part in self.parts)

    @property
    def loaded_bytes(self) -> int:
        """Its size in memory: packed where it can stay so, else 16-bit."""
        packed = sum(part.held_type.num_bytes(math.prod(part.shape)) for part in self.parts)
        return packed if self.is_packed else 2 * math.prod(self.shape)

    @property
    def input_order(self) -> torch.Tensor | None:
        """Where `read_blocks` cannot reorder the columns, `x[:, input_order] @ blocks.T` is the layer's result."""
        if self.columns is None or self.columns.run % self.parts[0].qtype.block_weights == 0:
            return None
        return self.columns.sources().argsort()

    def read_float(self) -> torch.Tensor:
        import torch

        from strata_kernels.quants.ggml import dequantize

        if self.parts[0].qtype == I32:
            return self.read_stored(torch.int32).float()
        return self._arrange([dequantize(read_bytes(part), part.held_type) for part in self.parts])

    def read_stored(self, dtype: torch.dtype) -> torch.Tensor:
        """Quicker than `read_float`, for parts that are stored as `dtype`."""
        return self._arrange([read_bytes(part).view(dtype) for part in self.parts])

    def read_blocks(self) -> list[tuple[QuantType, torch.Tensor]]:
        """For each part of a matrix, its type and uint8 [rows, row bytes], with the rows in HF's order."""
        if len(self.shape) != 2:
            raise TypeError(f"{self.parts[0].name} is not a matrix; use read_float()")
        return [(part.held_type, self._reorder(read_bytes(part), part.held_type)) for part in self.parts]

    def _arrange(self, parts: list[torch.Tensor]) -> torch.Tensor:
        import torch

        values = parts[0] if len(parts) == 1 else torch.cat(parts)
        if self.rows:
            values = values[self.rows.sources()]
        if self.columns:
            values = values[:, self.columns.sources()]
        return (self.restore(values) if self.restore else values).reshape(self.shape)

    def _reorder(self, blocks: torch.Tensor, qtype: QuantType) -> torch.Tensor:
        if self.rows:
            blocks = blocks.index_select(0, self.rows.sources())  # indexing would copy byte by byte
        if self.columns and self.input_order is None:
            sources = self.columns.sources()[:: qtype.block_weights] // qtype.block_weights
            blocks = blocks.unflatten(1, (-1, qtype.block_bytes))[:, sources].flatten(1)
        return blocks


def read_bytes(tensor: FileTensor) -> torch.Tensor:
    """uint8 [..., row bytes], of its `held_type`."""
    import torch

    if tensor.scaling:
        from strata_vllm.formats.repacking import read_dense

        return read_dense(tensor)
    data = torch.empty(tensor.num_bytes, dtype=torch.uint8, device="cpu")
    buffer, done = memoryview(data.numpy()), 0
    try:
        with tensor.path.open("rb", buffering=0) as file:
            while done < len(buffer) and (count := os.preadv(file.fileno(), [buffer[done:]], tensor.offset + done)):
                done += count
    except OSError as error:
        raise StrataError(f"Cannot read {tensor.path}: {error.strerror}. Check the file and its disk.") from error
    if done < len(buffer):
        raise StrataError(
            f"{tensor.path} ends inside tensor {quote(tensor.name)}: it has shrunk since its header was read. "
            "Start again once nothing is writing to it."
        )
    return data.view(*tensor.shape[:-1], -1)
