"""Rows of a table that stays in its file. A mapping would fault them in one at a time."""

import ctypes
import os
from importlib.util import find_spec
from pathlib import Path

import torch


class RowReader:
    def __init__(self, path: Path, offset: int, num_rows: int, row_bytes: int) -> None:
        self._file = path.open("rb", buffering=0)
        os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        self._offset, self._num_rows, self._row_bytes = offset, num_rows, row_bytes
        library = find_spec("strata_kernels._row_reader")
        if library is None:
            raise ImportError("Strata's C library is not built. Install the project with pip, which needs gcc.")
        self._read = ctypes.CDLL(library.origin).strata_read_rows
        long, pointer = ctypes.c_int64, ctypes.c_void_p
        self._read.argtypes = (ctypes.c_int, long, long, pointer, long, pointer)

    def read(self, rows: torch.Tensor, out: torch.Tensor) -> None:
        """Fill the start of uint8 `out` with the rows that int64 `rows` name. Both are contiguous, on the CPU."""
        ids = rows.numpy()
        if ids.min() < 0 or ids.max() >= self._num_rows or len(ids) * self._row_bytes > out.numel():
            raise IndexError(f"{len(ids)} rows from {ids.min()} to {ids.max()} do not fit the table or the buffer")
        fd = self._file.fileno()
        if error := self._read(fd, self._offset, self._row_bytes, rows.data_ptr(), len(ids), out.data_ptr()):
            raise OSError(error, os.strerror(error), self._file.name)
