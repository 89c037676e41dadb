"""What overlapped windows yield.

While later stages check a window, the first runs the next, on a *guess* of the answer: that every draft stands, and
which token and drafts follow. If the guess holds, that next step is short, since the first stage has done its part.
"""

from collections.abc import Sequence

from strata_placement.acceptance import Verdict

SHORT_GUESS, SHORT_GUESS_STEPS, SHORT_MEMORY_STEPS = 0.6, 2, 30


def chain_length(length: int) -> int:
    """The drafts that a window of this length and its guess take. They need the room of one window with as many."""
    return 2 * length + 1


def longest_overlapped(most: int) -> int:
    return max(0, most - 1) // 2


class Overlap:
    """The block's drafts overlap in pairs of windows: the second has no guess, whose passes would delay it. Copied
    drafts need no passes, so every window has one."""

    def __init__(self, are_copied: bool) -> None:
        self._are_copied = are_copied
        self._short, self._short_steps = SHORT_GUESS, SHORT_GUESS_STEPS  # a short step's time, over a whole one's
        self._whole: tuple[int, float] | None = None  # the length and the seconds of the last whole step
        self._held: Verdict | None = None  # of the last step, if its guess held

    def tokens(self, length: int, tokens_per_step: Sequence[float]) -> float:
        """In the time of one whole step."""
        holds = tokens_per_step[length + 1] - tokens_per_step[length]
        if self._are_copied:
            return tokens_per_step[length] / (1 - holds + holds * self._short)
        return tokens_per_step[chain_length(length)] / (1 + holds * self._short)

    def observe(
        self, verdict: Verdict, has_held: bool | None, seconds: float | None
    ) -> tuple[list[Verdict], float | None]:
        """`has_held` is None for a step with no guess. Returns the verdict on a whole chain of drafts, once that is
        known, and the step's time had it been whole."""
        before, self._held = self._held, verdict if has_held else None
        if before:
            seconds = self._as_whole(verdict.length, seconds)
        elif has_held is not None and seconds:
            self._whole = verdict.length, seconds
        if before and not self._are_copied:
            done = before.length + 1
            return [Verdict(done + verdict.length, before.confidences, done + verdict.num_accepted)], seconds
        if has_held is None:
            return [verdict], seconds
        with_guess = Verdict(verdict.length + 1, verdict.confidences, verdict.num_accepted + has_held)
        return [] if has_held and not self._are_copied else [with_guess], seconds

    def _as_whole(self, length: int, seconds: float | None) -> float | None:
        if seconds and self._whole and self._whole[0] == length:
            self._short_steps = min(self._short_steps + 1, SHORT_MEMORY_STEPS)
            self._short += (min(seconds / self._whole[1], 1.0) - self._short) / self._short_steps
        return seconds and seconds / self._short
