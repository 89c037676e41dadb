"""Two pretended stages. They take steps in order, and say when each would be answered, and with what."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from vllm.v1.core.sched.output import SchedulerOutput

from benchmarks.overlap.times import StageTimes
from strata_kernels.drafts.repeats import MATCHED_TOKENS
from strata_placement.acceptance import Verdict
from strata_vllm.engine.messages import StepOutput

ENGINE_SECONDS = 300e-6  # assumed: for the scheduler to make a step, and for that to reach the stages


@dataclass(frozen=True)
class Chain:
    num_made: int  # the rest are dropped
    num_right: int


class Drafter:
    """Each draft stands with a chance, which is `fading` times that of the one before."""

    def __init__(self, chance: float, fading: float, most: int) -> None:
        self._chances, self._random = [chance * fading**at for at in range(most)], random.Random(0)

    def draft(self, text: Sequence[int], known: int, distance: int) -> Chain:
        """What follows the first `known` tokens. It is copied, if there is a `distance` and the block agrees."""
        most = len(self._chances)
        num_right = next((at for at, chance in enumerate(self._chances) if self._random.random() >= chance), most)
        if not distance:
            return Chain(most, num_right)
        places = range(known - MATCHED_TOKENS, min(known + most, len(text)))
        num_same = next((count for count, at in enumerate(places) if text[at] != text[at - distance]), len(places))
        is_copied = num_right and num_same > MATCHED_TOKENS
        return Chain(most, num_same - MATCHED_TOKENS) if is_copied else Chain(1, min(num_right, 1))


class TwoStages:
    def __init__(self, times: StageTimes, drafter: Drafter) -> None:
        self.text: list[int] = []  # the running request's prompt and reply
        self.windows = Counter[str]()
        self._times, self._drafter, self._random = times, drafter, random.Random(1)
        self._known, self._drafts, self._guess = 0, Chain(0, 0), Chain(0, 0)
        self._first_free = self._answered = self._guess_made = 0.0
        self._guess_sent: float | None = None  # of the last answer
        self._has_held, self._unread = False, 0

    def run(self, step: SchedulerOutput, now: float) -> tuple[StepOutput, float]:
        now += ENGINE_SECONDS
        if not step.num_scheduled_tokens:
            return StepOutput([]), max(now, self._answered)
        (name,), notes = step.num_scheduled_tokens, step.strata_notes.drafts
        length, next_length = len(step.scheduled_spec_decode_tokens.get(name, ())), step.num_spec_tokens_to_schedule
        for new in step.scheduled_new_reqs:
            self._known = self._unread = new.prompt_len
        is_prompt, self._unread = self._unread > 0, self._unread - step.total_num_scheduled_tokens
        if self._unread > 0:
            return StepOutput([name], sampled_token_ids=[[]]), now
        has_guess = notes.checks_guess and self._guess.num_made > length
        has_held, distance = has_guess and self._guess.num_right > length, notes.distances.get(name, 0)
        self._pass_time(step, now, length, has_guess, 1 if has_held or distance else next_length)
        self._has_held, accepted = has_held, min(length, self._drafts.num_right)
        sampled = [*self.text, *[0] * length][self._known :][: 1 + accepted]
        verdicts = [] if is_prompt else [Verdict(length, (), accepted)]
        self._known = min(self._known + len(sampled), len(self.text))
        self._draft(notes.makes_guess, distance, next_length)
        self.windows[f"{length} drafts{', overlapped' * notes.checks_guess}"] += 1
        output = StepOutput([name], sampled_token_ids=[sampled], verdicts=verdicts)
        output.has_held = has_held if notes.checks_guess else None
        return output, self._answered

    def _pass_time(self, step: SchedulerOutput, now: float, length: int, has_guess: bool, num_passes: int) -> None:
        times, window = self._times, self._times.windows[length]
        first, last = self._random.choice(window.first), self._random.choice(window.last)
        if step.strata_notes.state_saves is not None and self._guess_sent is not None:
            ahead = max(now, self._first_free, self._guess_sent) + (1 + length) * times.state_copy + first
            handed = max(ahead + window.shared, self._answered)
            handed += 0 if self._has_held else 2 * times.state_copy + self._random.choice(window.first)
        else:
            handed = max(now, self._first_free, self._answered) + first
        ready = max(max(now, self._answered) + times.preparing, self._guess_made)
        last += (max(1, num_passes) - max(1, length)) * times.draft_pass + has_guess * window.shared
        self._first_free, self._answered = handed, max(handed, ready) + last
        self._guess_sent = ready if has_guess else None

    def _draft(self, makes_guess: bool, distance: int, length: int) -> None:
        fresh = self._drafter.draft(self.text, self._known, distance)
        self._drafts = Chain(length, self._guess.num_right - length - 1) if self._has_held else fresh
        self._guess = Chain(0, 0)
        if makes_guess and distance:
            stands = self._drafts.num_right >= length
            self._guess = fresh if stands else Chain(fresh.num_made, self._drafts.num_right)
        elif makes_guess and not self._has_held:
            self._guess, self._guess_made = fresh, self._answered + (1 + length) * self._times.draft_pass
