"""Mirrors of the structures in native.h and mailbox.c."""

import ctypes
from typing import Any


def _fields(layout: str) -> list[tuple[str, Any]]:
    """Every field is an int64, or a pointer if it is starred."""
    return [(name.lstrip("*"), ctypes.c_void_p if name.startswith("*") else ctypes.c_int64) for name in layout.split()]


class RamLayout(ctypes.Structure):
    _fields_ = _fields(
        "num_layers num_experts is_direct drops_cache *fds *offsets *matrix_bytes *slot_ranges *slots num_slots "
        "ring_size *addresses bytes_read"
    )


class RowTable(ctypes.Structure):
    _fields_ = _fields("fd offset row_bytes num_rows *ids *out")


class CpuMatrix(ctypes.Structure):
    _fields_ = _fields("*quantize *dot *helper num_columns row_bytes input_bytes")


class CpuLayer(ctypes.Structure):
    _fields_ = (*_fields("hidden width"), ("gate", CpuMatrix), ("up", CpuMatrix), ("down", CpuMatrix))


class CpuBatch(ctypes.Structure):
    _fields_ = _fields("layer num_tokens top_k dtype *x *ids *weights *out")


class MailboxLayout(ctypes.Structure):
    _fields_ = (
        *_fields("*flags *lanes *expected"),
        ("batch", CpuBatch),
        *_fields("*addresses num_experts *ram *cpu *rows"),
    )
