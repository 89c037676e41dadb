"""A thread beside the worker that publishes its metrics and notices when a step stops moving."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

from vllm.logger import init_logger

from strata_vllm.monitoring import exposition
from strata_vllm.spec import metrics
from strata_vllm.spec.metrics import Sample
from strata_vllm.system import refusals

logger = init_logger(f"vllm.{__name__}")

PERIOD_SECONDS, REPORT_SECONDS, FATAL_SECONDS = 0.5, 30.0, 300.0


class Probe(Protocol):
    """A view of a worker. No method may wait for the device or for a step."""

    def samples(self) -> Iterable[Sample]: ...

    def progress(self) -> int:
        """Goes up with every layer."""

    def describe_stall(self) -> str: ...


class Monitor:
    def __init__(
        self,
        probe: Probe,
        more_samples: Callable[[], Iterable[Sample]],
        labels: Mapping[str, str],
        is_waiting: Callable[[], bool],
    ) -> None:
        """`labels` tell a stage's samples from the others'. While it waits for one of those, the stall is theirs."""
        self._probe, self._more_samples = probe, more_samples
        self._labels, self._is_waiting = dict(labels), is_waiting
        self._num_begun = self._num_ended = self._num_stalls = 0
        self._position: tuple[int, int] | None = None
        self._moved_at, self._is_reported = time.monotonic(), False
        self._stopped = threading.Event()
        self._publish()
        self._thread = threading.Thread(target=self._run, name="strata-monitor", daemon=True)
        self._thread.start()

    def step_began(self) -> None:
        self._num_begun += 1

    def step_ended(self) -> None:
        self._num_ended += 1

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(PERIOD_SECONDS)

    def _run(self) -> None:
        while not self._stopped.wait(PERIOD_SECONDS):
            try:
                self._publish()
            except Exception as error:  # a full disk or a lost card must not end the watch
                logger.warning_once("Strata's metrics are out of date: %s", str(error))
            self._watch()

    def _publish(self) -> None:
        samples = [*self._probe.samples(), *self._more_samples(), metrics.STALLS.sample(self._num_stalls)]
        exposition.publish(sample._replace(labels=self._labels | sample.labels) for sample in samples)

    def _watch(self) -> None:
        position, now = (self._num_ended, self._probe.progress()), time.monotonic()
        if position != self._position or self._num_begun == self._num_ended or self._is_waiting():
            self._position, self._moved_at, self._is_reported = position, now, False
        elif now - self._moved_at > FATAL_SECONDS:
            logger.error("A step has made no progress for %.0f s. Stopping, so that its requests end.", FATAL_SECONDS)
            refusals.report(f"A step made no progress for {FATAL_SECONDS:.0f} s. {self._probe.describe_stall()}")
            os._exit(1)  # the stuck thread cannot be interrupted; vLLM's API server sees the engine die
        elif now - self._moved_at > REPORT_SECONDS and not self._is_reported:
            self._is_reported = True
            self._num_stalls += 1
            logger.warning("A step has made no progress for %.0f s. %s", REPORT_SECONDS, self._probe.describe_stall())
