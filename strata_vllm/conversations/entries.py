"""The files: one for each layer and span of tokens. It imports nothing slow, for `strata cache`."""

import json
import os
import struct
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from strata_placement.atomic import atomically
from strata_vllm.system.private_files import open_private

FOLDER, DESCRIPTION, PARTIAL = "conversations", "model.json", "partial"
VERSION = 1
SPAN_TOKENS = 1024
_HEADER = struct.Struct("<4sIII")  # the magic, the version, the payload's bytes and its checksum
_MAGIC = b"STRC"
HEADER_BYTES = _HEADER.size


class Damaged(Exception):
    """An entry is not what was written under its name."""


@dataclass(frozen=True)
class Span:
    """The tokens from the last multiple of SPAN_TOKENS up to `end`. Its key stands for every token before `end`."""

    end: int
    key: bytes

    @property
    def first(self) -> int:
        return (self.end - 1) // SPAN_TOKENS * SPAN_TOKENS

    @property
    def name(self) -> str:
        return f"{self.end}-{self.key.hex()}"


def end_of(name: str) -> int | None:
    """Of the span with this name, if it is one."""
    digits = name.partition("-")[0]
    return int(digits) if digits.isascii() and digits.isdigit() else None


def names_in(folder: Path) -> set[str]:
    """A folder that cannot be listed holds nothing that could be used."""
    try:
        return set(os.listdir(folder))
    except OSError:
        return set()


class Entries:
    """One model's. `form` describes a payload's types and shape: read as another form, it counts as damaged."""

    def __init__(self, folder: Path, description: dict[str, Any]) -> None:
        self.folder, self._description = folder, description

    def path(self, span: Span, layer: str = "") -> Path:
        return self.folder / span.name / layer

    def read_into(self, span: Span, layer: str, form: str, payload: memoryview) -> None:
        """Raises FileNotFoundError or Damaged. A damaged entry is deleted, so that it is saved again."""
        path, header, excess = self.path(span, layer), bytearray(HEADER_BYTES), bytearray(1)
        try:
            file = os.open(path, os.O_RDONLY)
            try:
                is_whole = os.readv(file, [header, payload, excess]) == HEADER_BYTES + len(payload)
            finally:
                os.close(file)
            if is_whole and header == _header(span, layer, form, payload):
                return
            fault = "it fails its checksum" if is_whole else "its size is wrong"
        except FileNotFoundError:
            raise
        except OSError as error:
            fault = str(error.strerror)
        with suppress(OSError):
            path.unlink()
        raise Damaged(f"{path}: {fault}")

    def write(self, span: Span, layer: str, form: str, payload: memoryview) -> None:
        """Call with the folder's lock held."""
        for folder in (self.folder, self.path(span)):
            folder.mkdir(0o700, exist_ok=True)
        if not (self.folder / DESCRIPTION).exists():
            self._replace(self.folder / DESCRIPTION, json.dumps({"version": VERSION} | self._description).encode())
        self._replace(self.path(span, layer), _header(span, layer, form, payload), payload)

    def _replace(self, path: Path, *parts: bytes | memoryview) -> None:
        """Nothing is synced: a file that a power cut leaves incomplete fails its checksum."""
        with atomically(path, self.folder.parent / PARTIAL) as scratch, open_private(scratch) as file:
            file.writelines(parts)


def _header(span: Span, layer: str, form: str, payload: memoryview) -> bytes:
    checksum = zlib.crc32(payload, zlib.crc32(f"{span.name}/{layer}/{form}".encode()))
    return _HEADER.pack(_MAGIC, VERSION, len(payload), checksum)
