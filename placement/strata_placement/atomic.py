"""The one way in which a file or a folder is stored: it appears whole, or not at all."""

import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def atomically(path: Path, scratch: Path | None = None) -> Iterator[Path]:
    """Yields the place to write at. A file replaces the one at `path`, but a folder with contents is never replaced."""
    scratch = scratch or path.with_name(f".{path.name}.{os.getpid()}-{threading.get_native_id()}.part")
    try:
        yield scratch
        scratch.replace(path)
    except BaseException:
        with suppress(OSError):
            shutil.rmtree(scratch) if scratch.is_dir() else scratch.unlink()
        raise
