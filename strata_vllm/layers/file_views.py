"""Where in which file a tensor from vLLM's safetensors loader lies. The loader hands over views of mapped files."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch

from strata_vllm.formats.held_files import HeldPath


class Mapping(NamedTuple):
    start: int
    end: int
    file: HeldPath
    offset: int  # of `start`, in the file

    def place_of(self, address: int) -> tuple[HeldPath, int]:
        return self.file, self.offset + address - self.start


def find_mapping(address: int, files: Iterable[HeldPath]) -> Mapping | None:
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, _, offset, _, _, *name = line.split(maxsplit=5)
        start, end = (int(bound, 16) for bound in span.split(b"-"))
        if start <= address < end:  # the kernel gives a mapping and a descriptor the same name, also once it is deleted
            file = next((file for file in files if [os.readlink(os.fsencode(file))] == name), None)
            return Mapping(start, end, file, int(offset, 16)) if file else None
    return None


class FileViews:
    def __init__(self) -> None:
        self._mappings: dict[Mapping, torch.Tensor] = {}  # a tensor is kept, so that no other file takes its addresses

    def locate(self, tensor: torch.Tensor, files: Iterable[HeldPath]) -> tuple[HeldPath | None, int]:
        address = tensor.data_ptr()
        if not tensor.is_contiguous():
            return None, 0
        known = (mapping for mapping in self._mappings if mapping.start <= address < mapping.end)
        if mapping := next(known, None) or find_mapping(address, files):
            self._mappings.setdefault(mapping, tensor)
            return mapping.place_of(address)
        return None, 0

    def clear(self) -> None:
        self._mappings.clear()
