"""Rows of a table that stays in its file. A mapping would fault them in one at a time."""

import os
from pathlib import Path

import numpy as np
import torch

from strata_kernels import native
from strata_kernels.native.structures import RowTable


class RowReader:
    def __init__(self, path: Path, offset: int, num_rows: int, row_bytes: int) -> None:
        self._file = path.open("rb", buffering=0)
        os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        self.path, self._offset, self._num_rows, self._row_bytes = path, offset, num_rows, row_bytes

    def as_table(self, rows: torch.Tensor, out: torch.Tensor) -> RowTable:
        """For the mailbox's thread, which then reads as `read` does."""
        place = self._file.fileno(), self._offset, self._row_bytes, self._num_rows
        return RowTable(*place, rows.data_ptr(), out.data_ptr())

    def expect(self, rows: np.ndarray) -> None:
        """Start bringing these rows, contiguous int64, into the page cache."""
        place = self._file.fileno(), self._offset, self._row_bytes
        native.library().strata_read_rows(*place, rows.ctypes.data, len(rows), None)

    def read(self, rows: torch.Tensor, out: torch.Tensor) -> None:
        """Fill the start of uint8 `out` with the rows that int64 `rows` name. Both are contiguous, on the CPU."""
        ids = rows.numpy()
        if ids.min() < 0 or ids.max() >= self._num_rows or len(ids) * self._row_bytes > out.numel():
            raise IndexError(f"{len(ids)} rows from {ids.min()} to {ids.max()} do not fit the table or the buffer")
        fd, read = self._file.fileno(), native.library().strata_read_rows
        if error := read(fd, self._offset, self._row_bytes, rows.data_ptr(), len(ids), out.data_ptr()):
            raise OSError(error, os.strerror(error), self._file.name)
