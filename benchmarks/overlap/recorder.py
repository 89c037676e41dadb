"""For `--worker-extension-cls`: times a stage's part of each step of decoding, once `/collective_rpc` has asked."""

import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from vllm.v1.core.single_type_kv_cache_manager import MambaManager

NUM_COPIES = 8


class StageRecorder:
    def time_stage(self: Any) -> None:
        """For one request and no overlap. The last stage then prepares a step only once the first is done with it, so
        that each has the GPU to itself."""
        stage, times = self.runtime.stage, defaultdict[str, list[float]](list)
        inbound = stage.hidden_states.inbound if stage.is_last else stage._samples.inbound
        self._stage_times, now = times, dict[str, float]()

        wait_for_note, notes = inbound.wait, []

        def wrap(owner: Any, name: str, before: str, after: Callable[..., None]) -> None:
            stock = getattr(owner, name)

            def timed(*args: Any) -> Any:
                now[before] = time.perf_counter()
                result = stock(*args)
                after(*args)
                return result

            setattr(owner, name, timed)

        def began(step: Any, *_: Any) -> None:
            drafts = sum(map(len, step.scheduled_spec_decode_tokens.values()))
            is_usual = step.total_num_scheduled_tokens - 1 == drafts == step.num_spec_tokens_to_schedule
            now["drafts"] = drafts if is_usual and not step.scheduled_new_reqs else -1
            if stage.is_last and step.total_num_scheduled_tokens:
                notes.append(wait_for_note())
            now["began"] = time.perf_counter()

        def ended(*_: Any) -> None:
            if now["drafts"] >= 0 and "arrived" in now:
                times[str(now["drafts"])].append(time.perf_counter() - now.pop("arrived"))
                times["preparing"].append(now["waiting"] - now["began"])

        inbound.wait = lambda: notes.pop() if notes else wait_for_note()
        wrap(stage, "begin", "beginning", began)
        wrap(inbound, "wait", "waiting", lambda: now.update(arrived=time.perf_counter()))
        wrap(stage, "answer" if stage.is_last else "pass_on", "ending", ended)

    def time_draft_passes(self: Any) -> None:
        """It makes the host wait for the card, so call it once the steps have been timed."""
        speculator, passes = self.runtime.stock.speculator, self._stage_times["draft_pass"]
        if speculator:
            stock = speculator._run_multi_step_decode

            def timed(*args: Any) -> None:
                passes.append(self._seconds(lambda: stock(*args)) / (args[-1] - 1))

            speculator._run_multi_step_decode = timed

    def stage_times(self: Any) -> dict[str, list[float]]:
        """Those since the last call."""
        times = {name: list(values) for name, values in self._stage_times.items()}
        for values in self._stage_times.values():
            values.clear()
        return times

    @torch.inference_mode()
    def time_state_copy(self: Any) -> float:
        """On the first stage, while the server is idle. Block 0 always has memory."""
        groups = self.model_runner.kv_cache_config.kv_cache_groups if self.rank == 0 else ()
        states = [at for at, group in enumerate(groups) if isinstance(group.manager_config.params, MambaManager.Params)]
        blocks = [part[0] for group in states for part in self.steps.mover._parts[group]]
        pairs = [(torch.empty_like(block), block) for block in blocks]
        return min(self._seconds(lambda: [room.copy_(block) for room, block in pairs]) for _ in range(NUM_COPIES))

    def _seconds(self: Any, work: Callable[[], object]) -> float:
        torch.accelerator.synchronize()
        start = time.perf_counter()
        work()
        torch.accelerator.synchronize()
        return time.perf_counter() - start
