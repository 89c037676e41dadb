"""The structures and enums of native.h, read from it, so that the two sides cannot disagree."""

import ctypes
import re
from functools import cache
from pathlib import Path
from typing import Any

_HEADER = re.sub(r"//.*", "", Path(__file__).with_name("native.h").read_text())
_NUMBERS = {"int64_t": ctypes.c_int64, "double": ctypes.c_double}


def enum(name: str) -> dict[str, int]:
    return {member: int(value) for member, value in re.findall(r"(\w+) = (-?\d+)", _body(f"enum {name}"))}


@cache
def structure(name: str) -> Any:
    fields = []
    for kind, members in re.findall(r"(?:const |struct )*(\w+) ([^;]+);", _body(f"struct {name}")):
        for star, member in re.findall(r"(\*?)(\w+)", members):
            is_pointer = star or kind.endswith("_fn")
            fields.append((member, ctypes.c_void_p if is_pointer else _NUMBERS.get(kind) or structure(kind)))
    return type(name, (ctypes.Structure,), {"_fields_": fields})


def _body(heading: str) -> str:
    return _HEADER.split(f"{heading} {{")[1].partition("}")[0]


RamLayout, RowTable, MailboxLayout = map(structure, ("ram_layout", "row_table", "mailbox"))
StoredMatrix: Any = structure("stored_matrix")
CpuMatrix, CpuLayer, CpuBatch = map(structure, ("cpu_matrix", "cpu_layer", "cpu_batch"))
