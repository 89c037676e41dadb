"""For `--worker-extension-cls`: records decode steps when `/collective_rpc` asks. It does nothing until then."""

from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile


class StepRecorder:
    experts: Any
    monitor: Any

    def count_reads(self) -> dict[str, int]:
        """Steps so far, and the bytes of the experts that they used. An expert counts once for each pass of a layer."""
        torch.cuda.synchronize()
        cache = self.experts.cache
        uses = zip(cache.layers, cache.count_uses().sum(1).tolist(), strict=True)
        return {"steps": self.monitor._num_begun, "expert_bytes": sum(layer.shape.num_bytes * n for layer, n in uses)}

    def start_tracing(self) -> None:
        self._tracer = profile(activities=[ProfilerActivity.CUDA])
        self._tracer.start()
        torch.cuda.synchronize()
        self._first_traced = self.monitor._num_begun

    def stop_tracing(self) -> dict[str, Any]:
        """Each kernel and copy, with its start and end in microseconds."""
        torch.cuda.synchronize()
        self._tracer.stop()
        events = self._tracer.profiler.kineto_results.events()
        on_card = [event for event in events if event.device_type() == torch.autograd.DeviceType.CUDA]
        origin = min(event.start_ns() for event in on_card)
        spans = [(each.name(), (each.start_ns() - origin) / 1e3, (each.end_ns() - origin) / 1e3) for each in on_card]
        return {"steps": self.monitor._num_begun - self._first_traced, "spans": spans}
