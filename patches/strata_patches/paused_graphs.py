"""Run steps without their graphs for a while. vLLM has that choice only at the start, with --enforce-eager."""

from collections.abc import Callable
from typing import Any

from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

from strata_patches.replace import replace


def apply(are_paused: Callable[[], bool]) -> None:
    """For the model's graphs and its draft's."""

    @replace(CudaGraphManager, "dispatch", expects=("num_reqs", "num_tokens"))
    def dispatch(stock: Any, self: CudaGraphManager, *args: Any, **kwargs: Any) -> Any:
        has_graphs = self._graphs_captured
        self._graphs_captured = has_graphs and not are_paused()
        try:
            return stock(self, *args, **kwargs)
        finally:
            self._graphs_captured = has_graphs
