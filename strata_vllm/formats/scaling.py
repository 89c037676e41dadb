"""Scales that a file keeps in tensors of their own, apart from the matrix that they multiply, and the like."""

import math
from pathlib import Path
from typing import NamedTuple

ITEM_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "F8_E4M3": 1, "F8_E8M0": 1, "U8": 1}


class Stored(NamedTuple):
    """A tensor of plain numbers."""

    name: str
    path: Path
    offset: int  # from the start of the file
    dtype: str  # as safetensors name it
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def num_bytes(self) -> int:
        return self.size * ITEM_BYTES[self.dtype]

    def item(self, index: int) -> "Stored":
        """Along its first dimension."""
        first = self._replace(shape=self.shape[1:])
        return first._replace(offset=self.offset + index * first.num_bytes)

    def items_from(self, first: int) -> "Stored":
        return self._replace(offset=self.item(first).offset)


class Scaling(NamedTuple):
    factor: Stored | None = None  # one float for each whole matrix
    divides: bool = False  # the factor is stored as its reciprocal
    scales: Stored | None = None  # with these, the matrix's own tensor has only codes
    tile: tuple[int, int] = (1, 1)  # the rows and columns that share one of them
    biases: Stored | None = None  # of an expert's matrix, one for each row
    is_transposed: bool = False  # floats, or FP8 and its scales, column after column
    part: str = "WHOLE"  # which rows of its tensor, its scales and its biases are its own, as native.h names them
