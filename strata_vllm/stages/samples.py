"""Sampled tokens and drafts on their way from the last stage to all the others."""

from collections import deque
from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.pp_utils import PPHandler, compute_need_sampled_mask

from strata_vllm.stages.channel import Note, room_for, views_like
from strata_vllm.stages.network import Inbound, Outbound


@dataclass
class _Step:
    """One that this stage has passed on. The arrays have a row for each request, and none if the step failed."""

    attempt: int
    requests: Set[str]
    slots: np.ndarray | None = None  # the runner's, or -1 where the request will not need the sample
    generations: np.ndarray | None = None  # of those slots
    has_drafts: bool = False


class Samples(PPHandler):
    """Each step with tokens gets one answer. The scheduler leaves a request out for as many steps as there are
    stages, so that is when the answer is due."""

    inbound: Inbound | None = None

    def __init__(self, max_requests: int, most_drafts: int, device: torch.device, num_stages: int) -> None:
        super().__init__(max_requests, most_drafts, device)
        self.outbound: list[Outbound] = []
        counts = torch.empty(max_requests, dtype=torch.int32, device="meta")
        tokens = torch.empty(max_requests, 1 + most_drafts, dtype=torch.int64, device="meta")
        parts = [tokens, tokens[:, 1:], counts, counts]
        self.message = torch.zeros(room_for(parts), dtype=torch.uint8, device=device)
        self._tokens, self._drafts, self._num_sampled, self._num_rejected = views_like(self.message, parts)
        self._slots = torch.zeros(max_requests, dtype=torch.int64, device=device)
        self._in_flight: deque[_Step | None] = deque([None] * num_stages)

    def broadcast(
        self, tokens: torch.Tensor, num_sampled: torch.Tensor, num_rejected: torch.Tensor, batch: InputBatch
    ) -> None:
        num_requests, width = tokens.shape
        self._tokens[:num_requests, :width] = tokens
        self._num_sampled[:num_requests] = num_sampled
        self._num_rejected[:num_requests] = num_rejected

    def broadcast_drafts(self, draft_tokens: torch.Tensor) -> None:
        self._drafts[: len(draft_tokens)] = draft_tokens

    def answer(self, has_failed: bool) -> None:
        """On the last stage, once the step is sampled and its drafts are made."""
        for sender in self.outbound:
            sender.write([self.message])
            sender.post(Note(0, has_failed))

    def receive(self, batch: InputBatch, recv_drafts: bool) -> bool:
        """Notes what the answer will be for. Returns whether every request of the batch needs it."""
        needed, step = compute_need_sampled_mask(batch), self._in_flight[-1]
        if needed is None:
            return False
        if step:
            step.slots = np.where(needed, batch.idx_mapping_np, -1)
            step.generations, step.has_drafts = self.req_idx_gen_np[step.slots], recv_drafts
        return bool(needed.all())

    def get_prev_sampled_outputs(self, has_forward: bool = True) -> None:
        """`begin` has applied them already, while the pages that they touch were sure to be there."""

    def begin(self, attempt: int, requests: Set[str], leaving: Set[str], apply: Callable[..., None]) -> int | None:
        """Gives the answers that are due to the runner's `apply`. If a step failed, returns its attempt.

        Those for requests that are `leaving` are due now: one may save recurrent state for the prefix cache.
        """
        if not self.inbound:
            return None
        steps, failed = self._in_flight, None
        last_due = max(
            (at for at, step in enumerate(steps) if step and not leaving.isdisjoint(step.requests)), default=0
        )
        for at in range(last_due + 1):
            if (step := steps[at]) and not self._take_answer(self.inbound, step, apply):
                failed = step.attempt
            steps[at] = None
        steps.popleft()
        steps.append(_Step(attempt, requests) if requests else None)
        return failed

    def warm_up(self, runner: Any) -> None:
        """Triton compiles apart for a count of 1 and for multiples of 16. Rows of -1 change nothing."""
        for num_requests in {min(count, len(self._slots)) for count in (1, 2, 16)}:
            for has_drafts in {False, self.num_speculative_steps > 0}:
                self._apply(np.full(num_requests, -1), has_drafts, runner.postprocess_sampled)
        runner.model_state.postprocess_state(self._slots[:1], 0)  # as after a chunk that samples nothing

    def _take_answer(self, inbound: Inbound, step: _Step, apply: Callable[..., None]) -> bool:
        has_failed = inbound.wait().has_failed
        if has_failed or step.slots is None:
            inbound.take()
        else:
            inbound.take([self.message])
            still_held = self.req_idx_gen_np[step.slots] == step.generations
            self._apply(np.where(still_held, step.slots, -1), step.has_drafts, apply)
        return not has_failed

    def _apply(self, slots: np.ndarray, has_drafts: bool, apply: Callable[..., None]) -> None:
        count = len(slots)
        apply(
            idx_mapping=self._slots[:count].copy_(torch.from_numpy(slots)),
            sampled_tokens=self._tokens[:count],
            num_sampled=self._num_sampled[:count],
            num_rejected=self._num_rejected[:count],
            draft_tokens=self._drafts[:count] if has_drafts else None,
        )
