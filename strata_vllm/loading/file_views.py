"""Where in which file a tensor from vLLM's safetensors loader lies. The loader hands over views of mapped files."""

from pathlib import Path

import torch


class FileViews:
    def __init__(self) -> None:
        # Start, end, file offset and path. One tensor of each mapping is kept, so that no other takes its addresses.
        self._mappings: list[tuple[int, int, int, Path | None, torch.Tensor]] = []

    def locate(self, tensor: torch.Tensor) -> tuple[Path | None, int]:
        if not tensor.is_contiguous():
            return None, 0
        address = tensor.data_ptr()
        for start, end, offset, path, _ in self._mappings:
            if start <= address < end:
                return path, offset + address - start
        for line in Path("/proc/self/maps").read_text().splitlines():
            span, _, offset_text, _, inode, *name = line.split(maxsplit=5)
            start, end = (int(bound, 16) for bound in span.split("-"))
            if start <= address < end and inode != "0" and Path(name[0]).is_file():
                self._mappings.append((start, end, int(offset_text, 16), Path(name[0]), tensor))
                return Path(name[0]), int(offset_text, 16) + address - start
        return None, 0

    def clear(self) -> None:
        self._mappings.clear()
