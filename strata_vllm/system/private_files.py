"""Files that are derived from prompts are for the server's user alone. It imports nothing slow, for `strata cache`."""

import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Literal


def open_private(path: Path, mode: Literal["wb", "xb"] = "wb", buffering: int = -1) -> BinaryIO:
    return open(path, mode, buffering, opener=lambda name, flags: os.open(name, flags, 0o600))


def make_private(folder: Path) -> None:
    """Closes a folder that others could read, and what lies directly in it. Links are left alone."""
    with suppress(OSError):
        for path in (folder, *(path for path in folder.iterdir() if not path.is_symlink())):
            with suppress(OSError):
                if (mode := path.stat().st_mode) & 0o077:
                    path.chmod(mode & 0o700)
