"""Which scheduler the engine gets. A user's own is extended by Strata's, without which steps run out of memory."""

from functools import partial
from typing import Any

from vllm.config import SchedulerConfig
from vllm.utils.import_utils import resolve_obj_by_qualname

from strata_vllm.errors import StrataError


def choose_scheduler(config: SchedulerConfig) -> None:
    ours = f"strata_vllm.engine.scheduler.{'Async' if config.async_scheduling else 'Sync'}StrataScheduler"
    own = config.scheduler_cls
    config.scheduler_cls = ours if own is None else _extended(own, ours)


def _extended(given: str | type, ours: str) -> Any:
    from vllm.v1.core.sched.scheduler import Scheduler

    from strata_vllm.engine.scheduler import SyncStrataScheduler

    try:
        own = resolve_obj_by_qualname(given) if isinstance(given, str) else given
    except (ImportError, AttributeError, ValueError) as error:
        raise StrataError(f"--scheduler-cls {given} cannot be imported ({error}). Write it as module.Class.") from error
    if not (isinstance(own, type) and issubclass(own, Scheduler)):
        raise StrataError(
            f"--scheduler-cls {given} does not work with Strata, which fits steps to memory by extending vLLM's "
            "Scheduler. Derive it from that class, or leave it out."
        )
    # A class that is made here could not be pickled for the engine's process.
    return given if issubclass(own, SyncStrataScheduler) else partial(_create, ours, own)


def _create(ours: str, own: type, *args: Any, **kwargs: Any) -> Any:
    return type(own.__name__, (resolve_obj_by_qualname(ours), own), {})(*args, **kwargs)
