"""The header of one GGUF file.

The gguf package's reader takes many seconds on a large vocabulary, fails on Q2_0, and believes every count.
"""

import itertools
import math
import mmap
import struct
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from strata_kernels.quants.types import BY_ID, F8_E4M3, SCALED_NVFP4, QuantType
from strata_vllm.errors import StrataError
from strata_vllm.formats.quoting import quote
from strata_vllm.formats.scaling import Scaling

# Each is many times what a real model needs. Together they bound the time and memory that a header can cost.
MAX_KEYS = 1 << 14
MAX_TENSORS = 1 << 16
MAX_ARRAY_ITEMS = 1 << 22  # over all arrays
MAX_HEADER_BYTES = 1 << 27
MAX_DIMS = 4
MAX_DIM_SIZE = 1 << 32

NGRAM_TABLE = "per_layer_token_embd.weight"
DOWNLOAD_AGAIN = "Download or convert it again."

_UINT32, _FLOAT32, _STRING, _ARRAY, _UINT64 = 4, 6, 8, 9, 10
_NUMBER_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_UNSUPPORTED_TYPES = {34: "TQ1_0", 35: "TQ2_0", 41: "Q1_0", 43: "F8_E4M3"}
I32, ROUTING_TABLE = QuantType("I32", 26, 1, 4), ".ffn_gate_tid2eid.weight"  # the one tensor of integers


@dataclass(frozen=True)
class FileTensor:
    name: str
    path: Path
    offset: int  # from the start of the file
    shape: tuple[int, ...]  # in torch's order; blocks run along the last dimension
    qtype: QuantType
    scaling: Scaling | None = None

    @property
    def held_type(self) -> QuantType:
        """In a dense layer."""
        return SCALED_NVFP4 if self.scaling and self.scaling.factor else self.qtype

    @property
    def num_bytes(self) -> int:
        return self.qtype.num_bytes(math.prod(self.shape))


@dataclass(frozen=True)
class Header:
    path: Path
    metadata: dict[str, Any]
    tensors: list[FileTensor]


def read_header(path: Path) -> Header:
    """Parse the header, and check that the file holds every tensor that it lists."""
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise StrataError(
                    f"{path} is not a GGUF file: it does not start with 'GGUF'. "
                    "If it is a Git LFS pointer or a failed download, download it again."
                )
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Parser(path, data).header()
    except OSError as error:
        raise StrataError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error


def ends_inside_header(start: bytes) -> bool:
    """Whether more of a file is needed than `start`. A header does not state its length."""
    try:
        _Parser(Path(), start).header()
    except StrataError as error:
        return isinstance(error, _ShortHeader) and start.startswith(b"GGUF")
    return False


def count_tensors(path: Path) -> int:
    """As the first bytes claim, which is quick. 0 if they cannot be read."""
    with suppress(OSError), path.open("rb") as file:
        return int.from_bytes(file.read(16)[8:], "little")
    return 0


class _ShortHeader(StrataError):
    pass


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap | bytes) -> None:
        self.path, self.data = path, data
        self.position = 4
        self.end = min(len(data), MAX_HEADER_BYTES)
        self.num_array_items = 0

    def header(self) -> Header:
        version = self.value(_UINT32)
        if version not in (2, 3):
            raise StrataError(
                f"{self.path} is big-endian or has an unknown GGUF version ({version}). "
                "Use a little-endian file of version 2 or 3."
            )
        num_tensors = self.limited(self.value(_UINT64), MAX_TENSORS, "tensors")
        metadata: dict[str, Any] = {}
        for _ in range(self.limited(self.value(_UINT64), MAX_KEYS, "metadata keys")):
            key = self.value(_STRING)
            if key in metadata:
                raise self.damaged(f"it has the key {quote(key)} twice")
            metadata[key] = self.value(self.value(_UINT32))
        tensors = [self.tensor() for _ in range(num_tensors)]
        return Header(self.path, metadata, self.place(tensors, metadata.get("general.alignment", 32)))

    def tensor(self) -> FileTensor:
        name = self.value(_STRING)
        num_dims = self.limited(self.value(_UINT32), MAX_DIMS, f"dimensions for tensor {quote(name)}")
        shape = tuple(reversed(self.values(_UINT64, num_dims)))
        if not shape or not all(0 < size <= MAX_DIM_SIZE for size in shape):
            raise self.damaged(f"tensor {quote(name)} has shape {shape}, and sizes go from 1 to {MAX_DIM_SIZE:,}")
        type_id = self.value(_UINT32)
        qtype = F8_E4M3 if (type_id, name) == (F8_E4M3.id, NGRAM_TABLE) else BY_ID.get(type_id)
        if type_id == I32.id and name.endswith(ROUTING_TABLE):
            qtype = I32
        if qtype is None:
            names = ", ".join(each.name for each in BY_ID.values())
            raise StrataError(
                f"{self.path}: tensor {quote(name)} has the unsupported type "
                f"{_UNSUPPORTED_TYPES.get(type_id, f'id {type_id}')}. Use a file made of {names}."
            )
        if shape[-1] % qtype.block_weights:
            raise self.damaged(f"tensor {quote(name)} has rows of {shape[-1]}, which are not whole {qtype.name} blocks")
        return FileTensor(name, self.path, self.value(_UINT64), shape, qtype)

    def place(self, tensors: list[FileTensor], alignment: Any) -> list[FileTensor]:
        """Turn offsets within the data section into offsets within the file."""
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise self.damaged(f"its alignment, {quote(alignment)}, is not a power of two")
        for tensor in tensors:
            if tensor.offset % alignment:
                raise self.damaged(f"tensor {quote(tensor.name)} is not aligned to {alignment} bytes")
        for before, after in itertools.pairwise(sorted(tensors, key=lambda tensor: tensor.offset)):
            if before.offset + before.num_bytes > after.offset:
                raise self.damaged(f"tensors {quote(before.name)} and {quote(after.name)} overlap")
        start = self.position + -self.position % alignment
        needed = max((start + tensor.offset + tensor.num_bytes for tensor in tensors), default=0)
        if needed > len(self.data):
            cut = (tensor for tensor in tensors if start + tensor.offset + tensor.num_bytes > len(self.data))
            first = min(cut, key=lambda tensor: tensor.offset)
            raise self.truncated(f"its tensors need {needed:,}, so it ends before {quote(first.name)} does")
        return [replace(tensor, offset=start + tensor.offset) for tensor in tensors]

    def value(self, kind: int) -> Any:
        if kind != _ARRAY:
            return self.values(kind, 1)[0]
        item_kind, count = self.value(_UINT32), self.value(_UINT64)
        self.num_array_items = self.limited(self.num_array_items + count, MAX_ARRAY_ITEMS, "array items")
        return self.values(item_kind, count)

    def values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return self.strings(count)
        if kind not in _NUMBER_FORMATS:
            raise self.damaged(f"its metadata has a nested array or an unknown value type ({kind})")
        layout = struct.Struct(f"<{count}{_NUMBER_FORMATS[kind]}")
        start, self.position = self.position, self.position + layout.size
        if self.position > self.end:
            raise self.overrun(self.position)
        numbers = list(layout.unpack_from(self.data, start))
        if kind == _FLOAT32 and count == 1:
            return [float(str(np.float32(numbers[0])))]  # 1e-06, as in the original config, not 9.999999974752427e-07
        return numbers

    def strings(self, count: int) -> list[str]:
        # A vocabulary makes half a million turns of this loop, so it calls no method of ours.
        data, position, end, read_length = self.data, self.position, self.end, struct.Struct("<Q").unpack_from
        strings = []
        for _ in range(count):
            start = position + 8
            if start > end:
                raise self.overrun(start)
            position = start + read_length(data, position)[0]
            if position > end:
                raise self.overrun(position)
            strings.append(data[start:position].decode(errors="replace"))
        self.position = position
        return strings

    def limited(self, count: int, limit: int, what: str) -> int:
        if count > limit:
            raise self.damaged(f"it claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def overrun(self, position: int) -> StrataError:
        if position > MAX_HEADER_BYTES:
            return self.damaged(f"it claims {position:,} bytes of header, and the limit is {MAX_HEADER_BYTES:,}")
        return _ShortHeader(str(self.truncated("ends inside its header")))

    def truncated(self, detail: str) -> StrataError:
        return StrataError(f"{self.path} is truncated: it has {len(self.data):,} bytes and {detail}. {DOWNLOAD_AGAIN}")

    def damaged(self, cause: str) -> StrataError:
        return StrataError(f"{self.path} is damaged: {cause}. {DOWNLOAD_AGAIN}")
