"""Notices a model file changing under the running server, before an answer computed from it goes out."""

import os
from collections.abc import Iterable
from pathlib import Path

from strata_vllm.errors import StrataError


class FileWatch:
    """Files are held open, so deleting one or moving another over it does no harm."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._files = {path: path.open("rb", buffering=0) for path in paths}
        self._stamps = {path: self._stamp(path) for path in self._files}

    def check(self) -> None:
        for path, stamp in self._stamps.items():
            if self._stamp(path) != stamp:
                raise StrataError(
                    f"{path} changed while it was being served. Start again once nothing is writing to it."
                )

    def _stamp(self, path: Path) -> tuple[int, int]:
        status = os.fstat(self._files[path].fileno())
        return status.st_size, status.st_mtime_ns
