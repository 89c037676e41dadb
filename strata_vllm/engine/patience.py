"""For how long the host does the waiting, once the card has given up on it.

Steps have no graphs meanwhile, which is slower. But none can fail in that way again, so every request moves on.
"""

FIRST_STEPS, MOST_STEPS = 256, 16384


class Patience:
    """Only steps with no prompt count, so what is recomputed always gets to its end."""

    def __init__(self) -> None:
        self.num_steps = 0
        self._steps_left = -MOST_STEPS

    @property
    def lasts(self) -> bool:
        return self._steps_left > 0

    def begin(self) -> None:
        """For twice as long as the last time, unless that was long ago."""
        is_repeat = self._steps_left > -MOST_STEPS
        self.num_steps = self._steps_left = min(2 * self.num_steps, MOST_STEPS) if is_repeat else FIRST_STEPS

    def count_decode_step(self) -> None:
        self._steps_left -= 1
