"""A worker for `--worker-cls` whose last stage fails in the method that FAILS_IN names."""

import os
import signal

import torch

from strata_vllm.errors import StrataError

if torch.cuda.is_available():
    from strata_vllm.engine.gpu_worker import GpuWorker as Base
else:
    from strata_vllm.device.cpu.worker import CpuWorker as Base

REASON = "The test refuses. Do something else."


class RefusingWorker(Base):
    def _fail_in(self, place):
        wanted, _, how = os.environ["FAILS_IN"].partition(":")
        if place == wanted and self.rank == len(self.assignments) - 1:
            if how == "stopped":
                os.kill(os.getppid(), signal.SIGTERM)
                return
            if how == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            raise ValueError("a bug") if how == "bug" else StrataError(REASON)

    def load_model(self, **kwargs):
        self._fail_in("load")
        super().load_model(**kwargs)

    def determine_available_memory(self):
        self._fail_in("sizing")
        return super().determine_available_memory()

    def _execute(self, step):
        if self.monitor:
            self._fail_in("step")
        return super()._execute(step)
