"""A scheduler for `--scheduler-cls` that changes the length of the window, and what is dropped, at every step."""

import itertools

from strata_vllm.drafting import spare_states
from strata_vllm.engine.scheduler import AsyncStrataScheduler

spare_states.MEMORY_STEPS = 1  # so that states lose their memory and get it back all the time


class RestlessScheduler(AsyncStrataScheduler):
    lengths = itertools.cycle([3, 0, 3, 1, 0, 0, 2, 3, 3, 1, 2])
    least_confidences = itertools.cycle([0.0, 0.0, 2.0, 0.9])

    def schedule(self, *args, **kwargs):
        if self.running:
            self.drafts.lengths.fixed = next(self.lengths)
            self.drafts.lengths.min_p = next(self.least_confidences)
        return super().schedule(*args, **kwargs)


class SteadilyRestlessScheduler(AsyncStrataScheduler):
    """For several stages, whose steps with no tokens vary in number: only the others move it on."""

    windows = itertools.cycle([(3, 0.0), (2, 2.0), (3, 0.0), (0, 0.0), (1, 0.0)])
    window = next(windows)

    def schedule(self, *args, **kwargs):
        self.drafts.lengths.fixed, self.drafts.lengths.min_p = self.window
        step = super().schedule(*args, **kwargs)
        if step.num_scheduled_tokens:
            self.window = next(self.windows)
        return step
