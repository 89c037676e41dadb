"""Ties the engine's processes and temporary files to the server's process, however that ends.

vLLM's engine outlives a server that is killed, and would keep the card and the pinned RAM. So the server holds a lock
in its temporary folder, which the system releases when it ends.
"""

import fcntl
import logging
import multiprocessing
import os
import shutil
import threading
from contextlib import suppress
from pathlib import Path

from strata_placement.atomic import atomically

logger = logging.getLogger(f"vllm.{__name__}")  # vLLM may be only half imported

_INHERITED, _LOCK = "STRATA_SERVER_LOCK", "server.lock"
_tied_pid: int | None = None  # of this process, once it holds or watches the lock; a fork starts afresh


def hold(folder: Path) -> None:
    """Call in the server. It also removes the folders of servers that were killed together with all their processes."""
    global _tied_pid
    for lock in folder.parent.glob(f"strata-*/{_LOCK}"):
        with suppress(OSError), lock.open("rb") as file:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            shutil.rmtree(lock.parent)
    with atomically(folder / _LOCK) as scratch:  # so it is never seen unlocked
        held = os.open(scratch, os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.lockf(held, fcntl.LOCK_EX)  # unlike flock's, forked children do not share it
    os.environ[_INHERITED], _tied_pid = str(folder / _LOCK), os.getpid()


def end_with_server() -> None:
    """Does nothing outside the processes that a server of Strata's has started through `multiprocessing`."""
    global _tied_pid
    is_child = multiprocessing.current_process().name != "MainProcess"  # known even while a spawned one imports
    if is_child and _INHERITED in os.environ and _tied_pid != os.getpid():
        _tied_pid = os.getpid()
        threading.Thread(
            target=_watch, args=[Path(os.environ[_INHERITED])], name="strata-lifeline", daemon=True
        ).start()


def _watch(lock: Path) -> None:
    with suppress(FileNotFoundError), lock.open("rb") as file:  # another process may have cleared up already
        fcntl.lockf(file, fcntl.LOCK_SH)
    logger.error("The server's process has ended without stopping this one, so it stops by itself.")
    shutil.rmtree(lock.parent, ignore_errors=True)
    os._exit(1)
