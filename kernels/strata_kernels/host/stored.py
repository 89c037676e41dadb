"""Reading matrices that a file holds otherwise than kernels take them. native/stored_matrices.c does the work."""

import ctypes
import os

from strata_kernels import native
from strata_kernels.native.structures import StoredMatrix, enum

PACKINGS, PARTS = enum("packing"), enum("part")
SCALE_DTYPES = {"F32": 0, "F16": 1, "BF16": 2}


def read_stored(matrix: StoredMatrix, address: int, drops_cache: bool, up_address: int = 0) -> None:
    """Into memory that has room for its blocks, and what follows them. A gate that shares a tensor brings its up."""
    if error := native.library().strata_read_stored(ctypes.byref(matrix), address, up_address, drops_cache):
        raise OSError(error, os.strerror(error))
