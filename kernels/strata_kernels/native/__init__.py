"""The C layer. ctypes releases the GIL for every call."""

import ctypes
from functools import cache
from importlib.util import find_spec

_POINTER, _INT, _LONG = ctypes.c_void_p, ctypes.c_int, ctypes.c_int64

# Name: the result, then the arguments.
_SIGNATURES = {
    "strata_queue_copies": (_INT, _POINTER, _POINTER, _LONG, _POINTER),
    "strata_read_rows": (_INT, _POINTER, _POINTER, _LONG, _POINTER),
    "strata_read_stored": (_INT, _POINTER, _POINTER, _POINTER, _INT),
    "strata_ram_start": (_POINTER, _POINTER),
    "strata_ram_locate": (_INT, _POINTER, _INT, _POINTER, _INT, _INT),
    "strata_ram_expect": (None, _POINTER, _INT, _POINTER, _INT),
    "strata_ram_take_back": (None, _POINTER, _POINTER, _INT, _POINTER),
    "strata_ram_note_holders": (None, _POINTER, _POINTER),
    "strata_ram_fill": (_INT, _POINTER),
    "strata_ram_retire": (None, _POINTER, _INT, _INT, _LONG),
    "strata_ram_enlist": (None, _POINTER, _INT, _INT),
    "strata_ram_stop": (None, _POINTER),
    "strata_cpu_start": (_POINTER, _POINTER, _INT, _INT),
    "strata_cpu_run": (_INT, _POINTER, _POINTER, _POINTER),
    "strata_cpu_read": (_INT, _POINTER, _POINTER, _LONG),
    "strata_cpu_allow": (None, _POINTER, _INT),
    "strata_cpu_stop": (None, _POINTER),
    "strata_mailbox_start": (_POINTER, _POINTER),
    "strata_mailbox_wake": (None, _POINTER),
    "strata_mailbox_stop": (None, _POINTER),
}


@cache
def library() -> ctypes.CDLL:
    built = find_spec("strata_kernels._native")
    if built is None:
        raise ImportError("Strata's C library is not built. Install the project with pip, which needs gcc.")
    loaded = ctypes.CDLL(built.origin)
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded
