"""Sampled tokens and drafts on their way from the last stage to all the others."""

from collections import deque
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.pp_utils import PPHandler, compute_need_sampled_mask

from strata_vllm.stages.answer import Answer
from strata_vllm.stages.channel import Note
from strata_vllm.stages.hidden_states import FailedUpstream
from strata_vllm.stages.network import Inbound, Outbound


@dataclass
class _Step:
    """One that this stage has passed on. The arrays have a row for each request, and none if the step failed."""

    attempt: int
    requests: Set[str]
    has_guess: bool
    slots: np.ndarray | None = None  # the runner's, or -1 where the request will not need the sample
    generations: np.ndarray | None = None  # of those slots
    has_drafts: bool = False


class Samples(PPHandler):
    """Each step with tokens gets one answer. The scheduler leaves a request out for as many steps as there are
    stages, so that is when the answer is due. The first stage may go on with a guess of it, and look afterwards."""

    inbound: Inbound | None = None

    def __init__(self, runner: Any, num_stages: int) -> None:
        shape, device = (runner.max_num_reqs, runner.num_speculative_steps), runner.device
        super().__init__(*shape, device)
        self.outbound: list[Outbound] = []
        self._runner, self._answer, self._on_host = runner, Answer(*shape, device), Answer(*shape, torch.device("cpu"))
        self.answer_bytes = self._answer.bytes.nbytes
        self._slots = torch.zeros(runner.max_num_reqs, dtype=torch.int64, device=device)
        self._in_flight: deque[_Step | None] = deque([None] * num_stages)
        self._assumed: tuple[_Step, int, list[int]] | None = None  # with its window's length, and its guess

    @property
    def is_ahead(self) -> bool:
        return self._assumed is not None

    def broadcast(
        self, tokens: torch.Tensor, num_sampled: torch.Tensor, num_rejected: torch.Tensor, batch: InputBatch
    ) -> None:
        num_requests, width = tokens.shape
        self._answer.tokens[:num_requests, :width] = tokens
        self._answer.num_sampled[:num_requests] = num_sampled
        self._answer.num_rejected[:num_requests] = num_rejected

    def broadcast_drafts(self, draft_tokens: torch.Tensor) -> None:
        self._answer.drafts[: len(draft_tokens)] = draft_tokens

    def answer(self, has_failed: bool) -> None:
        """On the last stage, once the step is sampled and its drafts are made."""
        for sender in self.outbound:
            sender.write([self._answer.bytes])
            sender.post(Note(0, has_failed))

    def send_guess(self, chain: Sequence[int]) -> None:
        """On the last stage, before it runs the step. `chain` may be empty."""
        if chain:
            self._on_host.foresee(chain)
        self.outbound[0].write([self._on_host.bytes] if chain else [])
        self.outbound[0].post(Note(len(chain) // 2, False))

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

    def begin(
        self, attempt: int, requests: Set[str], leaving: Set[str], has_guess: bool, may_assume: bool
    ) -> int | None:
        """Gives the runner the answers that are due, or a guess. If a step failed, returns its attempt.

        Those for requests that are `leaving` are due now: one may save recurrent state for the prefix cache.
        """
        if not self.inbound:
            return None
        steps, failed = self._in_flight, None
        last_due = max(
            (at for at, step in enumerate(steps) if step and not leaving.isdisjoint(step.requests)), default=0
        )
        for at in range(last_due + 1):
            step, steps[at] = steps[at], None
            if not step or (step.has_guess and self._take_guess(self.inbound, step, may_assume)):
                continue
            if not self._take_answer(self.inbound, step):
                failed = step.attempt
        steps.popleft()
        steps.append(_Step(attempt, requests, has_guess) if requests else None)
        return failed

    def confirm(self, restore: Callable[[int], None] | None) -> bool:
        """See `Stage.confirm`. The runner is left as if the real answer had come first."""
        assert self.inbound and self._assumed
        (step, length, chain), self._assumed = self._assumed, None
        has_failed = self.inbound.wait().has_failed
        self.inbound.take([self._on_host.bytes])
        if not has_failed and self._on_host.chain(length) == chain:
            return True
        self._runner.execute_model_state = None
        if has_failed:
            raise FailedUpstream
        if restore:
            assert step.slots is not None
            self._answer.bytes.copy_(self._on_host.bytes)
            restore(int(self._on_host.num_sampled[0]))
            self._runner.req_states.total_len.gpu[int(step.slots[0])].sub_(1 + length)  # all else is overwritten
            self._apply(step.slots, step.has_drafts)
        return False

    def warm_up(self) -> None:
        """Triton compiles apart for a count of 1 and for multiples of 16. Rows of -1 change nothing."""
        for num_requests in {min(count, len(self._slots)) for count in (1, 2, 16)}:
            for has_drafts in {False, self.num_speculative_steps > 0}:
                self._apply(np.full(num_requests, -1), has_drafts)
        self._runner.model_state.postprocess_state(self._slots[:1], 0)  # as after a chunk that samples nothing

    def _take_guess(self, inbound: Inbound, step: _Step, may_assume: bool) -> bool:
        """Returns whether it stands in for the answer."""
        length = inbound.wait().num_rows
        if not (length and may_assume and step.has_drafts and step.slots is not None):
            inbound.take()
            return False
        inbound.take([self._on_host.bytes])
        self._assumed = step, length, self._on_host.chain(length)
        self._answer.bytes.copy_(self._on_host.bytes)
        self._apply(step.slots, True)
        return True

    def _take_answer(self, inbound: Inbound, step: _Step) -> bool:
        has_failed = inbound.wait().has_failed
        if has_failed or step.slots is None:
            inbound.take()
        else:
            inbound.take([self._answer.bytes])
            still_held = self.req_idx_gen_np[step.slots] == step.generations
            self._apply(np.where(still_held, step.slots, -1), step.has_drafts)
        return not has_failed

    def _apply(self, slots: np.ndarray, has_drafts: bool) -> None:
        count, answer = len(slots), self._answer
        self._runner.postprocess_sampled(
            idx_mapping=self._slots[:count].copy_(torch.from_numpy(slots)),
            sampled_tokens=answer.tokens[:count],
            num_sampled=answer.num_sampled[:count],
            num_rejected=answer.num_rejected[:count],
            draft_tokens=answer.drafts[:count] if has_drafts else None,
        )
