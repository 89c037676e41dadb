"""Workers for `--worker-cls` of which one stage fails on request. A request is a file named FAULT-STAGE.

One named spare-FAULT-STAGE lets so many chances pass first.
"""

import json
import time

import torch

from strata_vllm.monitoring import monitor
from tests.support.fault_workers import CrowdedCard, faults, take

if torch.cuda.is_available():
    from strata_vllm.engine.worker import StrataWorker

    class Base(StrataWorker):
        def open_card(self, assigned):
            monitor.REPORT_SECONDS = 8.0
            return CrowdedCard(super().open_card(assigned), faults() / f"crowded-{self.rank}")

else:
    from tests.support.simulated_card import QuickSimulatedWorker as Base


class FaultyStage(Base):
    def load_model(self, **kwargs):
        super().load_model(**kwargs)
        runner = self.model_runner
        self._strike_after(self.runtime.weights, "run_experts", lambda *args: "prompt")  # decoding replays a graph
        self._strike_after(runner, "prepare_attn", lambda batch: None if batch.has_prefill else "decode")
        self._strike_after(runner, "sample", lambda *args: "sampling")

    def execute_model(self, step):
        path = faults() / f"steps-{self.rank}"
        if step.total_num_scheduled_tokens and path.exists():
            with path.open("a") as steps:
                print(step.total_num_scheduled_tokens, file=steps)
        return super().execute_model(step)

    def initialize_from_config(self, config):
        super().initialize_from_config(config)
        path, stock = faults() / f"headroom-{self.rank}", self.steps.headroom
        self.steps.headroom = lambda: [
            each._replace(**json.loads(path.read_text()) if path.exists() else {}) for each in stock()
        ]

    def _strike_after(self, owner, name, fault):
        stock = getattr(owner, name)

        def strike(*args):
            result = stock(*args)
            while (faults() / f"stall-{self.rank}").exists():
                time.sleep(0.1)
            asked = f"{fault(*args)}-{self.rank}"
            if not take(f"spare-{asked}") and take(asked):
                raise torch.OutOfMemoryError("asked for")
            return result

        setattr(owner, name, strike)
