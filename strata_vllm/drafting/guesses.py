"""The last stage's guess of its own next answer, on which the first stage runs the window after that.

It is one chain of drafts: those of the next window, the token that will be sampled after them, and the drafts to follow
that. If the first two parts come true, the third is used in place of fresh drafts, since the first stage has run it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.input_batch import InputBatch

from strata_kernels.drafts.repeats import DROPPED
from strata_placement.overlap import chain_length
from strata_vllm.drafting.guide import DraftNotes
from strata_vllm.drafting.speculator import without_doubts
from strata_vllm.drafting.stops import StoppingSpeculator, without_stops


@dataclass
class _Guess:
    chain: torch.Tensor  # [1, drafts]
    confidences: torch.Tensor
    on_host: list[int] | None = None

    @property
    def length(self) -> int:
        """Of each window."""
        return self.chain.shape[1] // 2


class GuessingSpeculator(StoppingSpeculator):
    """Only a step of one request makes or checks a guess."""

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        self.has_held: bool | None = None  # in the last step, if it checked a guess
        self._has_stages = vllm_config.parallel_config.pipeline_parallel_size > 1
        self._guess: _Guess | None = None
        self._check: Callable[[], bool] | None = None  # during a step's passes
        self._finish: Callable[[], _Guess] | None = None
        self._is_continuing = False

    def prepare_propose(self, batch: InputBatch, sampled: torch.Tensor, rejected: torch.Tensor, sampler: Any) -> None:
        super().prepare_propose(batch, sampled, rejected, sampler)
        self._rejected, self._last_tokens = rejected, sampler.req_states.last_sampled_tokens

    @torch.inference_mode()
    def propose(
        self, input_batch: InputBatch, *args: Any, num_speculative_tokens: int | None = None, **kwargs: Any
    ) -> torch.Tensor:
        notes, guess, length = self.notes, self._guess, num_speculative_tokens or 0
        self._guess = self._finish = None
        check = self._begin_check(guess, input_batch) if notes.checks_guess and guess else None
        self._check = check
        try:
            drafts = super().propose(input_batch, *args, num_speculative_tokens=num_speculative_tokens, **kwargs)
        finally:
            self._check = None
        self.has_held = bool(check and check()) if notes.checks_guess else None
        confidences = self.draft_token_confidence_probs[:1]
        if guess and self.has_held:
            drafts[:, :length], confidences[:, :length] = guess.chain[:, -length:], guess.confidences[:, -length:]
            self.confidences[input_batch.idx_mapping] = confidences
        if notes.makes_guess and notes.distances:
            self._guess = _Guess(*(each[:, : chain_length(length)].clone() for each in (drafts, confidences)))
        elif notes.makes_guess and not self.has_held:
            first = drafts[:, :length].clone(), confidences[:, :length].clone()
            self._finish = partial(self._continue, input_batch, *first, notes, kwargs.get("dp_sync_state"))
        return drafts

    @torch.inference_mode()
    def finish_guess(self) -> None:
        """Once the step's answer has left, so that these passes run while the first stage works."""
        finish, self._finish = self._finish, None
        if finish:
            self._guess = finish()

    def read_guess(self) -> list[int]:
        """Before the step that checks it. Empty if there is none, or if it cannot hold."""
        if guess := self._guess:
            guess.on_host = guess.chain[0].tolist()
            if DROPPED not in guess.on_host[: guess.length + 1]:
                return guess.on_host
        self._guess = None
        return []

    def _begin_check(self, guess: _Guess, batch: InputBatch) -> Callable[[], bool]:
        """The answer crosses to the host during the block's first pass, which is needed either way."""
        assert guess.on_host
        last_token, expected = self._last_tokens[int(batch.idx_mapping_np[0])], [0, guess.on_host[guess.length]]
        outcome = [each.to("cpu", non_blocking=True, copy=True) for each in (self._rejected[:1], last_token)]
        arrival = torch.cuda.Event()
        arrival.record()

        def check() -> bool:
            arrival.synchronize()
            return [int(each) for each in outcome] == expected

        return check

    def _continue(
        self, batch: InputBatch, drafts: torch.Tensor, confidences: torch.Tensor, notes: DraftNotes, dp_state: Any
    ) -> _Guess:
        """vLLM's later passes, once more. They write their drafts from the second column on."""
        length = drafts.shape[1]
        lengths_so_far, num_columns = batch.seq_lens_cpu_upper_bound + (length - 1), length + 2
        self.draft_max_seq_len = min(int(lengths_so_far[0]) + num_columns, self.max_model_len)
        self._is_continuing = length > 1
        try:
            self._run_multi_step_decode(batch, self._rejected, 1, False, dp_state, lengths_so_far, False, num_columns)
        finally:
            self._is_continuing = False
        chain = torch.cat([drafts, self.draft_tokens[:1, 1:num_columns]], dim=1)
        confidences = torch.cat([confidences, self.draft_token_confidence_probs[:1, 1:num_columns]], dim=1)
        chain = without_doubts(chain, confidences, notes.least_confidence)
        return _Guess(without_stops(chain, notes.stop_tokens), confidences)

    def _run_multi_step_decode(self, *args: Any) -> None:
        if not (self._check and self._check()):
            super()._run_multi_step_decode(*args)

    def _prepare_decode_inputs(self, *args: Any) -> None:
        if not self._is_continuing:  # else the last pass has
            super()._prepare_decode_inputs(*args)

    def _decode(
        self,
        num_reqs: int,
        num_tokens: int,
        attn_metadata: Any,
        slot_mappings: Any,
        across_dp: Any,
        graph_mode: Any,
        num_speculative_steps: int,
    ) -> None:
        """vLLM's last pass leaves no inputs for another. So it is told that none is the last."""
        count = self.num_speculative_steps + 1 if self._has_stages else num_speculative_steps
        super()._decode(num_reqs, num_tokens, attn_metadata, slot_mappings, across_dp, graph_mode, count)
