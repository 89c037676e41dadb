"""A model's files are opened once. Whatever then happens to their names, every process reads those same files."""

import os
import weakref
from contextlib import suppress
from pathlib import Path, PosixPath

from strata_vllm.errors import StrataError
from strata_vllm.spec.launch import OpenFile

Stamp = tuple[int, int]  # size, and the time of the last write


class HeldPath(PosixPath):
    """It prints and compares as the user's name, but opens as the file that had that name when it was held.

    Paths that are derived from it, such as its parent, are ordinary ones.
    """

    descriptor: int | None = None
    stamp: Stamp  # from when it was first held

    def __fspath__(self) -> str:
        return str(self) if self.descriptor is None else f"/proc/self/fd/{self.descriptor}"


def hold(path: Path) -> HeldPath:
    """The file stays open for as long as the result is referred to."""
    try:
        return _open(path, path)
    except OSError as error:
        raise StrataError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error


def stamp_of(file: Path) -> Stamp:
    status = file.stat()
    return status.st_size, status.st_mtime_ns


def hand_over(file: HeldPath) -> OpenFile:
    """This process keeps the file open until it ends."""
    assert file.descriptor is not None
    link = f"/proc/{os.getpid()}/fd/{os.dup(file.descriptor)}"
    return OpenFile(name=str(file), link=link, identity=_identity(file), stamp=file.stamp)


def take_over(held: OpenFile) -> HeldPath:
    """The file that another process holds. Its name serves where that process's descriptors are out of reach."""
    name = Path(held.name)
    for source in (Path(held.link), name):
        with suppress(OSError):
            if _identity(source) == held.identity == _identity(file := _open(name, source)):
                file.stamp = held.stamp
                return file
    raise StrataError(f"{name} was replaced or removed while the server started. Start again.")


def _open(name: Path, source: Path) -> HeldPath:
    file = HeldPath(name)
    file.descriptor = os.open(source, os.O_RDONLY)
    weakref.finalize(file, os.close, file.descriptor).atexit = False
    file.stamp = stamp_of(file)
    return file


def _identity(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_dev, status.st_ino
