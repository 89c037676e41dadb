"""The scheduler's side of drafting: it times the steps, and sets how many drafts follow each."""

import time
from collections import deque
from collections.abc import Iterable, Sequence

from vllm.config import VllmConfig
from vllm.config.compilation import decode_cudagraph_capture_max_tokens
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from strata_placement.acceptance import Verdict
from strata_placement.draft_window import DraftWindow
from strata_placement.overlap import longest_overlapped
from strata_placement.step_costs import Window
from strata_vllm.spec.launch import Launch


class DraftLengths:
    """vLLM indexes this by the number of requests, as it does its own table of lengths."""

    def __init__(self, config: VllmConfig) -> None:
        launch, num_stages = Launch.of(config), config.parallel_config.pipeline_parallel_size
        self.most, self.fixed = config.num_speculative_tokens, launch.draft_tokens
        self.least_confidence = self.min_p = launch.draft_min_p
        self.is_repeating = False  # copied drafts cost next to nothing, and nearly all stand
        self.may_overlap = False  # in this step
        self.fixed_overlaps = False  # whether a fixed number does, where it may
        self.overlaps = False  # the window that was chosen last
        self._window, self._copies = DraftWindow(self.most), DraftWindow(self.most, are_copied=True)
        self._graph_tokens = decode_cudagraph_capture_max_tokens(config.compilation_config)
        self._answers: deque[tuple[float, dict[str, int]]] = deque(maxlen=num_stages)

    def __getitem__(self, num_requests: int) -> int:
        most = min(self.most, max(0, self._graph_tokens // num_requests - 1)) if self._graph_tokens else self.most
        self.least_confidence, longest = self.min_p, longest_overlapped(most) * self.may_overlap
        if self.fixed is not None:
            window = Window(min(self.fixed, most), self.fixed_overlaps and 0 < self.fixed <= longest)
        elif self.is_repeating:
            window = self._copies.choose(num_requests, most, True) if longest else Window(most)
        else:
            window = self._window.choose(num_requests, most, self.may_overlap)
            self.least_confidence = max(self.min_p, self._window.least_confidence(num_requests, window.length))
        self.overlaps = window.overlaps
        return window.length

    def observe(
        self, step: SchedulerOutput, verdicts: Sequence[Verdict], were_copied: bool, has_held: bool | None = None
    ) -> None:
        """A step's time runs from its requests' last answer, so it spans every stage, and the making of its drafts."""
        now, requests = time.monotonic(), step.num_scheduled_tokens
        if were_copied and not self.may_overlap:  # there is nothing to choose, and they say nothing of the block's
            verdicts = ()
        if len(verdicts) < len(requests):  # or there was a prompt among them
            self._answers.clear()
        before = next((at for at, answered in reversed(self._answers) if answered.keys() == requests.keys()), None)
        if verdicts:
            window = self._copies if were_copied else self._window
            window.observe(verdicts, None if before is None else now - before, has_held)
        if len(verdicts) == len(requests):
            self._answers.append((now, requests))


def even_out(requests: Iterable[Request]) -> None:
    """Only windows of one length have graphs. Requests that were last in different steps may have others."""
    decoding = [request for request in requests if not request.is_prefill_chunk]
    shortest = min((len(request.spec_token_ids) for request in decoding), default=0)
    for request in decoding:
        request.spec_token_ids = request.spec_token_ids[:shortest]
