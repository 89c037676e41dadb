"""The scheduler's side of drafting: it times the steps, and sets how many drafts follow each."""

import time
from collections import deque
from collections.abc import Iterable, Sequence

from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from strata_placement.acceptance import Verdict
from strata_placement.draft_window import DraftWindow
from strata_vllm.spec.launch import Launch


class DraftLengths:
    """vLLM indexes this by the number of requests, as it does its own table of lengths."""

    def __init__(self, config: VllmConfig) -> None:
        launch = Launch.of(config)
        self.most, self.fixed = config.num_speculative_tokens, launch.draft_tokens
        self.least_confidence = self.min_p = launch.draft_min_p
        self.is_repeating = False  # copied drafts cost next to nothing, and nearly all stand
        self._window = DraftWindow(self.most)
        self._graph_tokens = config.compilation_config.max_cudagraph_capture_size
        self._answers: deque[tuple[float, dict[str, int]]] = deque(maxlen=config.parallel_config.pipeline_parallel_size)

    def __getitem__(self, num_requests: int) -> int:
        most = min(self.most, max(0, self._graph_tokens // num_requests - 1)) if self._graph_tokens else self.most
        if self.fixed is not None or self.is_repeating:
            self.least_confidence = self.min_p
            return most if self.fixed is None else min(self.fixed, most)
        length = self._window.choose(num_requests, most)
        self.least_confidence = max(self.min_p, self._window.least_confidence(num_requests, length))
        return length

    def observe(self, step: SchedulerOutput, verdicts: Sequence[Verdict], were_copied: bool) -> None:
        """A step's time runs from its requests' last answer, so it spans every stage, and the making of its drafts."""
        now, requests = time.monotonic(), step.num_scheduled_tokens
        verdicts = () if were_copied else verdicts  # they say nothing of the block's drafts, or of their cost
        if len(verdicts) < len(requests):  # or there was a prompt among them
            self._answers.clear()
        before = next((at for at, answered in reversed(self._answers) if answered.keys() == requests.keys()), None)
        if verdicts:
            self._window.observe(verdicts, None if before is None else now - before)
        if len(verdicts) == len(requests):
            self._answers.append((now, requests))


def even_out(requests: Iterable[Request]) -> None:
    """Only windows of one length have graphs. Requests that were last in different steps may have others."""
    decoding = [request for request in requests if not request.is_prefill_chunk]
    shortest = min((len(request.spec_token_ids) for request in decoding), default=0)
    for request in decoding:
        request.spec_token_ids = request.spec_token_ids[:shortest]
