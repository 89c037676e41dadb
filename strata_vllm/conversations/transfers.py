"""A worker's saves and loads. They run on threads and a stream of their own, beside the steps."""

import copy
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from vllm.logger import init_logger
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput

from strata_placement.sizes import format_size
from strata_vllm.conversations.entries import HEADER_BYTES, Entries, Span, names_in
from strata_vllm.conversations.layers import Layer
from strata_vllm.conversations.messages import Job, Jobs, Saved
from strata_vllm.conversations.runs import Run, runs_of
from strata_vllm.conversations.space import SPAN_BYTES, Space, mark_used, on_disk
from strata_vllm.monitoring import families
from strata_vllm.monitoring.families import Sample

logger = init_logger(f"vllm.{__name__}")

READERS = 16
IDLE_SECONDS = 0.01  # that a step with no tokens waits for a load, and so the most that a new request is held up
# A save competes with steps for the GIL and a core, so it rests beside them, for this many times as long as it works.
REST, BUSY_SECONDS = 3.0, 0.1
SAVER_NICENESS = 19  # of its thread alone: a layer waits for whichever of the CPU lane's threads loses its core
WARNING_SECONDS = 60.0
CLOSING_SECONDS = 3.0  # vLLM kills a worker soon after


class Abandoned(Exception):
    """The job's blocks have lost their contents."""


@dataclass(frozen=True)
class _Begun:
    job: Job
    generation: int
    after: torch.cuda.Event | None  # the steps that fill, or clear, its blocks


class Transfers:
    def __init__(
        self, layers: Sequence[Layer], entries: Entries, space: Space, device: torch.device, check: Callable[[], None]
    ) -> None:
        """`check` raises if what the steps have computed may be wrong."""
        self._layers, self._entries, self._space, self._device, self._check = layers, entries, space, device, check
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._blocks_left, self._num_at_blocks, self._generation = threading.Condition(), 0, 0
        self._saver = ThreadPoolExecutor(1, "strata-save", os.nice, (SAVER_NICENESS,))
        self._loader, self._readers = ThreadPoolExecutor(1, "strata-load"), ThreadPoolExecutor(READERS, "strata-read")
        self._saved: deque[str] = deque()
        self._loaded: deque[tuple[str, bool]] = deque()
        self._bytes_read = self._bytes_written = self._num_rejected = self._num_unsaved = self._restored_tokens = 0
        self._quiet_until: dict[str, float] = {}  # by message
        self._busy_until = 0.0
        self._last_load: Future[None] | None = None
        self._last_save = self._saver.submit(self._open)

    def step_began(self) -> None:
        """One with tokens."""
        self._busy_until = time.monotonic() + BUSY_SECONDS

    def start(self, jobs: Jobs, has_failed: bool) -> None:
        """Call once the step that brought them is launched."""
        generation = -1 if has_failed else self._generation
        if jobs.loads or jobs.saves:
            after = torch.cuda.current_stream(self._device).record_event() if self._stream else None
            for job in jobs.loads:
                self._last_load = self._loader.submit(self._load, _Begun(job, generation, after))
            for job in jobs.saves:
                self._last_save = self._saver.submit(self._save, _Begun(job, generation, after))
        self._restored_tokens = jobs.restored_tokens

    def wait_if_idle(self) -> None:
        """vLLM polls for a load with an empty step every millisecond, and each takes the GIL from the readers."""
        if self._last_load and time.monotonic() >= self._busy_until:
            wait([self._last_load], IDLE_SECONDS)

    def abandon(self) -> None:
        """Once this returns, no job that has been started touches a block again."""
        with self._blocks_left:
            self._generation += 1
            self._blocks_left.wait_for(lambda: not self._num_at_blocks)

    def report(self, output: ModelRunnerOutput) -> ModelRunnerOutput:
        """Adds the jobs that have ended to an output that is sure to reach the scheduler."""
        loaded, saved = dict(_drain(self._loaded)), list(_drain(self._saved))
        if loaded or saved:
            output = copy.copy(output)  # empty steps share one
            output.kv_connector_output = KVConnectorOutput(
                finished_recving=set(loaded),
                failed_recving={name for name, is_whole in loaded.items() if not is_whole},
                kv_connector_worker_meta=Saved(saved),
            )
        return output

    def close(self) -> None:
        """A conversation that has just ended gets a moment to reach the disk."""
        wait([self._last_save], CLOSING_SECONDS)
        self.abandon()

    def samples(self, is_first_stage: bool) -> Iterator[Sample]:
        if is_first_stage:
            yield families.RESTORED.sample(self._restored_tokens)
        yield families.STORED.sample(self._space.num_bytes)
        yield families.STORE_MOVED.sample(self._bytes_read, way="read")
        yield families.STORE_MOVED.sample(self._bytes_written, way="written")
        yield families.STORE_EVICTIONS.sample(self._space.num_evicted)
        yield families.REJECTED.sample(self._num_rejected)
        yield families.UNSAVED.sample(self._num_unsaved)

    def _open(self) -> None:
        try:
            with self._space.locked():
                self._space.make_room(0)
        except OSError as error:
            logger.warning("Conversations cannot be saved in %s: %s.", self._space.folder, error)

    def _save(self, begun: _Begun) -> None:
        folders = [self._entries.path(span) for span in begun.job.spans]
        try:
            self._wait_for_steps(begun)
            self._check()
            if self._missing(begun.job):
                with self._space.locked():
                    missing = self._missing(begun.job)
                    sizes = (on_disk(HEADER_BYTES + layer.num_bytes(span.end - span.first)) for span, layer in missing)
                    num_new = sum(not folder.exists() for folder in folders)
                    self._space.make_room(sum(sizes) + num_new * SPAN_BYTES, set(folders))
                    for span, layer in missing:
                        began = time.thread_time()
                        self._write(begun, span, layer)
                        if time.monotonic() < self._busy_until:
                            time.sleep(REST * (time.thread_time() - began))
        except Abandoned:
            pass
        except Exception as error:  # whatever it is, the conversation can be computed again
            self._num_unsaved += 1
            self._warn("A conversation was not saved in %s: %s.", self._space.folder, error)
        finally:
            mark_used(folders)
            self._saved.append(begun.job.name)

    def _missing(self, job: Job) -> list[tuple[Span, Layer]]:
        names = {span: names_in(self._entries.path(span)) for span in job.spans}
        return [(span, layer) for span, layer in self._entries_of(job) if layer.name not in names[span]]

    def _write(self, begun: _Begun, span: Span, layer: Layer) -> None:
        buffer = self._host_bytes(layer.num_bytes(span.end - span.first))
        with self._blocks_of(begun):
            buffer.copy_(layer.take(begun.job.tables[layer.group], span.first, span.end), non_blocking=True)
        data = buffer.numpy()
        if not layer.is_draft or data.any():  # zeros stand in for a draft's KV that was not on disk
            self._entries.write(span, layer.name, layer.form, data.data)
            self._bytes_written += len(data)

    def _load(self, begun: _Begun) -> None:
        job, is_whole, start = begun.job, False, time.monotonic()
        try:
            mark_used([self._entries.path(span) for span in job.spans])
            self._wait_for_steps(begun)
            spans = [span for span in job.spans if span.end > job.first]
            reads = [self._readers.submit(self._read, begun, run) for run in runs_of(self._layers, spans)]
            wait(reads)  # even if one raises, none may still be at the blocks once the job is reported
            faults = [fault for read in reads for fault in read.result()[1]]
            num_bytes = sum(read.result()[0] for read in reads)
            self._bytes_read += num_bytes
            self._num_rejected += len(faults)
            if faults:
                raise faults[0]
            is_whole = True
            num_tokens, seconds = job.spans[-1].end - job.first, time.monotonic() - start
            logger.info(
                "Restored %s tokens from %s on disk in %.2f s.", f"{num_tokens:,}", format_size(num_bytes), seconds
            )
        except Abandoned:
            pass
        except Exception as error:
            self._warn("A saved conversation cannot be restored whole, so it is recomputed: %s.", error)
        finally:
            self._loaded.append((job.name, is_whole))

    def _read(self, begun: _Begun, run: Run) -> tuple[int, list[Exception]]:
        job, buffer = begun.job, self._host_bytes(run.num_bytes)
        num_bytes, faults = run.read(self._entries, buffer.numpy())
        if not faults:
            with self._blocks_of(begun):
                first, on_device = max(run.spans[0].first, job.first), buffer.to(self._device, non_blocking=True)
                run.layer.put(job.tables[run.layer.group], first, run.spans[-1].end, on_device)
        return num_bytes, faults

    def _host_bytes(self, num_bytes: int) -> torch.Tensor:
        """Torch reuses pinned buffers, which also spares each entry its page faults."""
        return torch.empty(num_bytes, dtype=torch.uint8, device="cpu", pin_memory=self._stream is not None)

    def _entries_of(self, job: Job) -> list[tuple[Span, Layer]]:
        """Recurrent state comes last, so that a save that is cut short is no hit."""
        kv = [(span, layer) for span in job.spans for layer in self._layers if not layer.is_state]
        return kv + [(job.spans[-1], layer) for layer in self._layers if layer.is_state]

    def _wait_for_steps(self, begun: _Begun) -> None:
        while begun.after and not begun.after.query():  # `synchronize` would spin on a core that the CPU lane wants
            time.sleep(0.001)
        if begun.generation != self._generation:
            raise Abandoned

    @contextmanager
    def _blocks_of(self, begun: _Begun) -> Iterator[None]:
        """Threads are here side by side: each call into torch may wait for the GIL, and so would whoever queued."""
        with self._blocks_left:
            if begun.generation != self._generation:
                raise Abandoned
            self._num_at_blocks += 1
        try:
            with torch.inference_mode(), self._own_stream():
                yield
        finally:
            with self._blocks_left:
                self._num_at_blocks -= 1
                self._blocks_left.notify_all()

    @contextmanager
    def _own_stream(self) -> Iterator[None]:
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            try:
                yield
            finally:
                if self._stream:
                    self._stream.synchronize()

    def _warn(self, message: str, *args: object) -> None:
        if time.monotonic() >= self._quiet_until.get(message, 0.0):
            self._quiet_until[message] = time.monotonic() + WARNING_SECONDS
            logger.warning(message, *args)


def _drain(items: deque) -> Iterator:
    while items:
        yield items.popleft()
