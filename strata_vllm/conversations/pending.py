"""Jobs that a worker has yet to report. Once one is reported, no thread touches its blocks, wherever that is stuck."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from strata_vllm.conversations.messages import Job


class Abandoned(Exception):
    """The job's blocks have lost their contents, or have been given back."""


@dataclass(eq=False)
class Begun:
    job: Job
    after: torch.cuda.Event | None  # the steps that fill, or clear, its blocks
    is_dropped: bool
    began_at: float = field(default_factory=time.monotonic)
    in_the_way_at: float | None = None  # when a request first wanted blocks while it held some
    num_at_blocks: int = 0  # threads
    is_whole: bool | None = None  # None until its thread is done

    def check(self) -> None:
        if self.is_dropped:
            raise Abandoned


class PendingJobs:
    def __init__(self) -> None:
        self._jobs: list[Begun] = []
        self._changed = threading.Condition()

    def add(self, job: Job, after: torch.cuda.Event | None, is_dropped: bool) -> Begun:
        with self._changed:
            self._jobs.append(begun := Begun(job, after, is_dropped))
        return begun

    def running(self) -> list[Begun]:
        with self._changed:
            return [begun for begun in self._jobs if begun.is_whole is None and not begun.is_dropped]

    @contextmanager
    def blocks_of(self, begun: Begun) -> Iterator[None]:
        """Threads are here side by side: each call into torch may wait for the GIL, and so would whoever queued."""
        with self._changed:
            begun.check()
            begun.num_at_blocks += 1
        try:
            yield
        finally:
            with self._changed:
                begun.num_at_blocks -= 1
                self._changed.notify_all()

    def end(self, begun: Begun, is_whole: bool = True) -> None:
        begun.is_whole = is_whole

    def drop(self, begun: Begun) -> None:
        with self._changed:
            begun.is_dropped = True

    def abandon(self) -> None:
        """Drops them all, and waits until no thread is at their blocks."""
        with self._changed:
            for begun in self._jobs:
                begun.is_dropped = True
            self._changed.wait_for(lambda: not any(begun.num_at_blocks for begun in self._jobs))

    def take_ended(self) -> dict[str, bool]:
        """By name, whether each was done whole. A dropped job has ended as soon as no thread is at its blocks."""
        with self._changed:
            ended = [
                job for job in self._jobs if job.is_whole is not None or (job.is_dropped and not job.num_at_blocks)
            ]
            self._jobs = [begun for begun in self._jobs if begun not in ended]
        return {begun.job.name: bool(begun.is_whole) for begun in ended}
