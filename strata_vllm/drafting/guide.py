"""The scheduler's notes for the drafts that follow each step."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import or_

from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from strata_kernels.matmul.spans import ALL_SPANS
from strata_vllm.drafting.lengths import DraftLengths
from strata_vllm.drafting.text import Text


@dataclass(frozen=True)
class DraftNotes:
    least_confidence: float = 0.0
    spans: int = ALL_SPANS  # of the vocabulary, that the block scores
    distances: Mapping[str, int] = field(default_factory=dict)  # by request. With any, the block makes one draft.
    checks_repeats: bool = False  # whether the step's own drafts were made so
    stop_tokens: frozenset[int] = frozenset()  # that end one of the step's replies
    makes_guess: bool = False  # of the next step's answer, with which the first stage may run the one after
    checks_guess: bool = False  # of this step's answer


class DraftGuide:
    def __init__(self, config: VllmConfig) -> None:
        self.lengths = DraftLengths(config)
        self.follows_repeats = True
        self._vocab_size = config.model_config.get_vocab_size()
        self._texts: dict[str, Text] = {}
        self._distances: dict[str, int] = {}
        self._copying: set[str] = set()  # the requests whose drafts are from a repeat
        self._guessed: dict[str, int] = {}  # the tokens of the step whose answer has been guessed

    def before(self, running: Sequence[Request], may_overlap: bool = False) -> None:
        """The block's passes serve a whole batch, so they are saved only if every request is in a repeat."""
        self._texts = {each.request_id: self._texts.get(each.request_id) or Text() for each in running}
        self._copying &= self._texts.keys()
        self._distances = self._find_repeats(running) if self.follows_repeats else {}
        self.lengths.is_repeating, self.lengths.may_overlap = bool(self._distances), may_overlap

    def notes(self, step: SchedulerOutput, requests: Mapping[str, Request]) -> DraftNotes:
        names, length = step.num_scheduled_tokens.keys(), step.num_spec_tokens_to_schedule
        makes_guess, checks_guess = self._follow_guesses(step, requests) if names else (False, False)
        can_copy = length > 1 or makes_guess
        distances = {name: distance for name, distance in self._distances.items() if name in names and can_copy}
        checks_repeats = not self._copying.isdisjoint(names)
        self._copying = self._copying - names | distances.keys()
        spans = reduce(or_, (self._text(requests[name]).likely_spans(self._vocab_size) for name in names), 0)
        stops = frozenset(token for name in names for token in self._stop_tokens(requests[name]))
        least = self.lengths.least_confidence
        return DraftNotes(least, spans or ALL_SPANS, distances, checks_repeats, stops, makes_guess, checks_guess)

    def _follow_guesses(self, step: SchedulerOutput, requests: Mapping[str, Request]) -> tuple[bool, bool]:
        """A guess includes the drafts that follow its step, so it stands only while their number stays."""
        window = dict.fromkeys(step.num_scheduled_tokens, 1 + step.num_spec_tokens_to_schedule)
        checks = self._guessed == step.num_scheduled_tokens == window and not step.scheduled_new_reqs
        makes = self.lengths.overlaps and not any(requests[name].is_prefill_chunk for name in window)
        self._guessed = window if makes else {}
        return makes, checks

    def _stop_tokens(self, request: Request) -> list[int]:
        given = request.sampling_params.eos_token_id, *(request.sampling_params.stop_token_ids or ())
        return [token for token in given if token is not None and 0 <= token < self._vocab_size]

    def _find_repeats(self, running: Iterable[Request]) -> dict[str, int]:
        distances = {}
        for request in running:
            if request.is_prefill_chunk or not (distance := self._text(request).find_repeat()):
                return {}
            distances[request.request_id] = distance
        return distances

    def _text(self, request: Request) -> Text:
        text = self._texts.setdefault(request.request_id, Text())
        text.catch_up(request.all_token_ids)
        return text
