"""The worker's account of each step's drafts, for the scheduler's choice of length and for the metrics."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from vllm.v1.outputs import ModelRunnerOutput

from strata_kernels.drafts.repeats import COPIED
from strata_placement.acceptance import Verdict
from strata_vllm.drafting.speculator import Speculator
from strata_vllm.spec import metrics
from strata_vllm.spec.metrics import Sample

_OUTCOMES = ("accepted", "rejected", "dropped")


class Verdicts:
    """Kept with any kind of drafts, or none, so that tokens per step can be compared."""

    def __init__(self, most: int, speculator: Speculator | None) -> None:
        self._most, self._speculator = max(1, most), speculator
        self._steps: Counter[int] = Counter()
        self._drafts: Counter[tuple[int, str]] = Counter()
        self._copies: Counter[str] = Counter()
        self._tokens = 0

    def expect(self, batch: Any) -> Callable[[ModelRunnerOutput], list[Verdict]]:
        """Call before vLLM's `batch` is sampled, as the next drafts follow at once. The result reads its output."""
        lengths, is_prompt = batch.num_draft_tokens_per_req, batch.is_prefilling_np.tolist()
        slots, by_slot = batch.idx_mapping_np.tolist(), None
        if self._speculator and lengths is not None:
            by_slot = self._speculator.confidences.to("cpu", non_blocking=True, copy=True)

        def read(output: ModelRunnerOutput) -> list[Verdict]:
            rows = [row for row, tokens in enumerate(output.sampled_token_ids) if tokens and not is_prompt[row]]
            return self._count([Verdict(0, (), 0) if lengths is None else judge(output, row) for row in rows])

        def judge(output: ModelRunnerOutput, row: int) -> Verdict:
            confidences = [1.0] * self._most if by_slot is None else by_slot[slots[row]].tolist()
            kept = confidences[: output.num_verified_tokens_per_req[row]]
            return Verdict(int(lengths[row]), tuple(kept), len(output.sampled_token_ids[row]) - 1)

        return read

    def samples(self) -> Iterator[Sample]:
        for length in range(self._most + 1):
            yield metrics.DRAFT_STEPS.sample(self._steps[length], length=str(length))
        for position in range(self._most):
            for outcome in _OUTCOMES:
                count = self._drafts[position, outcome]
                yield metrics.DRAFTS.sample(count, position=str(position + 1), outcome=outcome)
        for outcome in _OUTCOMES[:2]:
            yield metrics.COPIED_DRAFTS.sample(self._copies[outcome], outcome=outcome)
        yield metrics.STEP_TOKENS.sample(self._tokens)

    def _count(self, verdicts: list[Verdict]) -> list[Verdict]:
        for length, confidences, num_accepted in verdicts:
            self._steps[length] += 1
            self._tokens += 1 + num_accepted
            for position in range(length):
                self._drafts[position, _OUTCOMES[(position >= num_accepted) + (position >= len(confidences))]] += 1
            self._copies.update(_OUTCOMES[at >= num_accepted] for at, each in enumerate(confidences) if each == COPIED)
        return verdicts
