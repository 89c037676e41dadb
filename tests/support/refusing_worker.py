"""A worker for `--worker-cls` whose last stage fails in the method that FAILS_IN names."""

import os
import signal

from strata_vllm.engine.worker import StrataWorker
from strata_vllm.errors import StrataError

REASON = "The test refuses. Do something else."


class RefusingWorker(StrataWorker):
    def _fail_in(self, place):
        wanted, _, how = os.environ["FAILS_IN"].partition(":")
        if place == wanted and self.rank == len(self.read_launch().stages) - 1:
            if how == "stopped":
                os.kill(os.getppid(), signal.SIGTERM)
                return
            if how == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            raise ValueError("a bug") if how == "bug" else StrataError(REASON)

    def load_model(self, **kwargs):
        self._fail_in("load")
        super().load_model(**kwargs)

    def determine_available_memory(self, *args):
        self._fail_in("sizing")
        return super().determine_available_memory(*args)

    def compile_or_warm_up_model(self):
        times, run = super().compile_or_warm_up_model(), self.steps.run
        self.steps.run = lambda step: self._fail_in("step") or run(step)
        return times
