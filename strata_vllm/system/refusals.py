"""Carries a refusal from the engine or a stage to the server's process, without the tracebacks along the way.

vLLM logs every error that ends one of its processes, so the log is where refusals are picked up. The first is put in a
file. From then on, tracebacks in any process could only show its consequences.
"""

import dis
import io
import logging
import multiprocessing
import os
import re
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from strata_patches.replace import PatchError
from strata_placement.atomic import atomically
from strata_placement.errors import PlanError
from strata_vllm.errors import StrataError

_FILE = "STRATA_REFUSAL_FILE"
_FATAL_LOGGERS = ("vllm.v1.engine.core", "vllm.v1.executor.multiproc_executor")
_ADVICE_OF_VLLM = re.compile(r"Try increasing `gpu_memory_utilization`.*", re.DOTALL)  # a flag that Strata refuses
_NO_CAUSE = (
    "The engine has ended. If the log above gives no cause, look in dmesg: "
    "the system kills processes when RAM runs out."
)


class EngineEnded(RuntimeError):
    """It crashed or was killed."""


def collect_in(folder: Path) -> None:
    """Call before an engine's processes start. Its caller then gets a refused start as a StrataError."""
    from strata_patches import engine_start

    if multiprocessing.parent_process() is None or _FILE not in os.environ:
        os.environ[_FILE] = str(folder / "refusal" / "reason")  # in a folder, which a later one cannot replace
        Path(os.environ[_FILE]).unlink(missing_ok=True)  # an earlier engine's
    engine_start.apply(why_ended)
    watch_log()


def watch_log() -> None:
    """Does nothing outside the processes of a server of Strata's."""
    if _FILE in os.environ:
        _wrap_record_factory()


def report(reason: str) -> None:
    """Call in a process that is about to end. The first reason stands."""
    if path := os.environ.get(_FILE):
        with suppress(OSError), atomically(Path(path).parent) as scratch:
            scratch.mkdir()
            (scratch / Path(path).name).write_bytes(os.fsencode(reason))


def reported() -> str | None:
    try:
        return os.fsdecode(Path(os.environ[_FILE]).read_bytes())
    except (KeyError, OSError):
        return None


def why_ended() -> Exception:
    return StrataError(reason) if (reason := reported()) else EngineEnded(_NO_CAUSE)


def reason_in(error: BaseException | None, is_starting: bool) -> str | None:
    """What a refusal says, or None for any other error. During the start, vLLM's own checks refuse too."""
    if error is None:
        return None
    if isinstance(error, StrataError | PlanError | PatchError | EngineEnded):
        return str(error)
    if is_starting and isinstance(error, ValidationError):
        return " ".join(map(_describe, error.errors()))
    if reason := reason_in(error.__cause__, is_starting=False):
        return reason
    if is_starting and _is_check_of_vllm(error):
        reason = str(error.args[0] if isinstance(error, KeyError) else error)
        return _ADVICE_OF_VLLM.sub("Lower --max-model-len, or leave more memory for conversations.", reason)
    return None


def _describe(fault: Any) -> str:
    place, message = ".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, ").strip()
    return f"{place}: {message}." if place else message


def _is_check_of_vllm(error: BaseException) -> bool:
    """Whether vLLM raised it on purpose. A bug can give the same types, but not at a `raise`."""
    from vllm.exceptions import VLLMClientError

    kinds = (ValueError, TypeError, KeyError, NotImplementedError, VLLMClientError)
    if not (isinstance(error, kinds) and str(error)):
        return False
    frames = [error.__traceback__]
    while frames[-1] and frames[-1].tb_next:
        frames.append(frames[-1].tb_next)
    if not ((last := frames[-1]) and last.tb_frame.f_globals.get("__name__", "").startswith("vllm.")):
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def shows_tracebacks() -> bool:
    return logging.getLogger("vllm").isEnabledFor(logging.DEBUG)


@cache
def _wrap_record_factory() -> None:
    """Unlike a handler's filter, the factory stays when vLLM configures its logging again."""
    make_record = logging.getLogRecordFactory()

    def make_quiet_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if record.exc_info and record.levelno >= logging.ERROR:
            _hear(record, record.exc_info[1])
        return record

    logging.setLogRecordFactory(make_quiet_record)


def _hear(record: logging.LogRecord, error: BaseException | None) -> None:
    is_fatal = record.name in _FATAL_LOGGERS
    if is_fatal and (reason := reason_in(error, is_starting="failed to start" in str(record.msg))):
        report(reason)
        record.msg, record.args = "%s %s", (record.getMessage(), reason)
    if reported() and not shows_tracebacks():
        record.exc_info = None
        if is_fatal and multiprocessing.parent_process():
            sys.stderr = io.StringIO()  # `multiprocessing` would print the traceback there
