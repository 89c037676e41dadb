"""Compiles kernels side by side, in forks of this process. They share nothing with it but Triton's cache on disk."""

import gc
import os
import select
import signal
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, NoReturn

from tqdm import tqdm

from strata_patches import dry_launches
from strata_patches.dry_launches import MissingKernel
from strata_placement.sizes import MIB
from strata_vllm.device import machine

COMPILER_RAM, FEWEST_COMPILERS = 768 * MIB, 2
PATIENCE_SECONDS = 300.0  # for one kernel
_JOB = struct.Struct("I")
_MOST_JOBS = select.PIPE_BUF // _JOB.size  # that any pipe holds


class Compilers:
    """A kernel that a fork fails to compile is compiled again as it is loaded, which shows the error."""

    def __init__(self) -> None:
        self._missing: dict[Any, MissingKernel] = {}
        self._batches: list[Batch] = []

    def rehearsing(self) -> AbstractContextManager[None]:
        """Triton's launches in this block only say which kernels are needed."""
        return dry_launches.noting_missing(self._missing)

    def start(self, ram_to_leave: int = 0) -> None:
        """Start on the kernels that have been missed since the last call."""
        num_started = sum(batch.num_jobs for batch in self._batches)
        if jobs := [kernel.compile for kernel in self._missing.values()][num_started:][:_MOST_JOBS]:
            affordable = max(FEWEST_COMPILERS, (machine.available_ram() - ram_to_leave) // COMPILER_RAM)
            self._batches.append(Batch(jobs, min(len(jobs), machine.allowed_threads(), affordable)))

    def finish(self) -> None:
        """Compile and load every kernel that has been missed."""
        if not self._missing:
            return
        with tqdm(total=len(self._missing), desc="Compiling kernels, for this start and later ones") as progress:
            self.start()
            for batch in self._batches:
                for _ in batch.wait():
                    progress.update()
        for kernel in self._missing.values():
            kernel.load()
        self._missing.clear()
        self._batches.clear()


class Batch:
    """Forks take the jobs' numbers from one pipe, and answer each with a byte in another."""

    def __init__(self, jobs: Sequence[Callable[[], None]], num_forks: int) -> None:
        self.num_jobs = len(jobs)
        queue, queue_end = os.pipe()
        os.write(queue_end, b"".join(map(_JOB.pack, range(len(jobs)))))
        os.close(queue_end)
        self._answers, answers_end = os.pipe()
        self._pids = []
        with suppress(OSError):  # fewer will do, or none
            for _ in range(num_forks):
                self._pids.append(os.fork() or self._work(jobs, queue, answers_end))
        os.close(queue)
        os.close(answers_end)

    def wait(self) -> Iterator[None]:
        """Yields for each job that ends."""
        answers = select.poll()
        answers.register(self._answers, select.POLLIN)
        try:
            while answers.poll(1000 * PATIENCE_SECONDS) and os.read(self._answers, 1):
                yield
        finally:
            os.close(self._answers)
            for pid in self._pids:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)

    def _work(self, jobs: Sequence[Callable[[], None]], queue: int, answers_end: int) -> NoReturn:
        try:
            gc.freeze()  # the parent's garbage may hold VRAM, which a fork cannot free
            os.close(self._answers)  # so an answer fails, and ends this process, once the parent has gone
            os.nice(5)
            while number := os.read(queue, _JOB.size):
                with suppress(Exception):
                    jobs[_JOB.unpack(number)[0]]()
                os.write(answers_end, b".")
        finally:
            os._exit(0)
