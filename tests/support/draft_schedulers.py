"""Schedulers for `--scheduler-cls` that set the length of the window, and what is dropped."""

import itertools
import time

from benchmarks.accuracy.forced_reply import ForcingScheduler
from benchmarks.speed.draft_switch import SwitchingScheduler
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


class ObedientScheduler(SwitchingScheduler, ForcingScheduler):
    """A request's `vllm_xargs` set its drafts and its reply. With `"preempt_at": N`, it is preempted after N tokens."""

    def schedule(self, *args, **kwargs):
        for request in list(self.running):
            due = (request.sampling_params.extra_args or {}).get("preempt_at")
            if due and request.num_output_tokens >= due and not request.num_preemptions:
                self.running.remove(request)
                self._preempt_request(request, time.monotonic(), drop_stale_output=True)
        return super().schedule(*args, **kwargs)
