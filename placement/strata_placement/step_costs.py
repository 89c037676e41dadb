"""What a step costs with each window.

A step's time swings with the text, through its misses, by more than two windows differ. So a running *pace* follows the
text while the usual window runs, and another is priced against the pace of the steps just before it.
"""

from typing import NamedTuple

PACE_STEPS = 8  # that the pace averages over
GUESS_STEPS, MOST_STEPS = 2, 60  # what a guessed cost counts for, and what a measured one can
STALL = 1.6  # times the expected time; a step that takes longer says nothing more about its window


class Window(NamedTuple):
    length: int  # its drafts
    overlaps: bool = False  # the first stage runs the next window meanwhile, on a guess


class StepCosts:
    """Only their ratios mean anything. That of a window which overlaps is for a step that every stage runs in turn."""

    def __init__(self, guessed_slope: float) -> None:
        self._guessed_slope = guessed_slope
        self._known: dict[Window, tuple[float, int]] = {}  # the cost, and how many steps it rests on
        self._pace, self._pace_steps = 0.0, 0  # seconds for a cost of 1

    @property
    def knows_overlap(self) -> bool:
        return any(window.overlaps for window in self._known)

    def cost(self, window: Window) -> float:
        """One that has never run is guessed from the nearest that has."""
        if window in self._known:
            return self._known[window][0]
        if not window.overlaps:
            return self._along_the_line(window.length)
        plain = self.cost(Window(window.length))
        if not self.knows_overlap:
            return plain
        nearest = min((each for each in self._known if each.overlaps), key=lambda each: abs(each[0] - window.length))
        return plain * self.cost(nearest) / self.cost(Window(nearest.length))

    def slowness(self, window: Window, seconds: float) -> float:
        """A step's time over what was expected of it."""
        return seconds / (self._pace * self.cost(window)) if self._pace_steps else 1.0

    def forget_pace(self) -> None:
        self._pace_steps = 0

    def observe_usual(self, window: Window, seconds: float) -> None:
        cost, _ = self._known.setdefault(window, (self.cost(window), GUESS_STEPS))
        seconds /= max(1.0, self.slowness(window, seconds) / STALL)
        self._pace_steps += 1
        self._pace += (seconds / cost - self._pace) / min(self._pace_steps, PACE_STEPS)

    def observe_trial(self, window: Window, seconds: float) -> None:
        if self._pace_steps >= PACE_STEPS:
            cost, steps = self._known.get(window, (self.cost(window), GUESS_STEPS))
            steps = min(steps + 1, MOST_STEPS)
            self._known[window] = cost * (1 + (min(self.slowness(window, seconds), STALL) - 1) / steps), steps

    def _along_the_line(self, length: int) -> float:
        """The one through the known windows that do not overlap."""
        known = {window.length: cost for window, (cost, _) in self._known.items() if not window.overlaps}
        slope = self._guessed_slope
        if not known:
            return 1 + slope * length
        if (shortest := min(known)) < (longest := max(known)):
            ratio = known[longest] / known[shortest]
            slope = max(0.0, ratio - 1) / max(longest - ratio * shortest, ratio - 1, 1e-3)  # from 0 to 1
        nearest = min(known, key=lambda each: abs(each - length))
        return known[nearest] * (1 + slope * length) / (1 + slope * nearest)
