"""What the layers of one model share while it loads and runs."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch
from vllm.logger import init_logger

from strata_kernels.host.row_requests import RowRequests
from strata_placement.sizes import MIB, format_size
from strata_vllm.device.host_memory import HostBytes, HostMemory, RamRefused
from strata_vllm.experts.host import HostExperts
from strata_vllm.experts.lanes.shared import SharedLane
from strata_vllm.formats.gguf.weights import Weight
from strata_vllm.layers.file_views import FileViews
from strata_vllm.models.common.checkpoint import Checkpoint

logger = init_logger(f"vllm.{__name__}")

RING_BYTES = 256 * MIB  # of pinned RAM, which the embedding must leave for experts

# (layer, activations, expert ids, routing weights, a shared expert to add) to the experts' sum
RunExperts = Callable[[int, torch.Tensor, torch.Tensor, torch.Tensor, SharedLane | None], torch.Tensor]


@dataclass
class ModelWeights:
    checkpoint: Checkpoint
    host: HostMemory
    device: torch.device
    ram_budget: int | None  # None while every expert can be held
    expert_layers: list[HostExperts] = field(default_factory=list)  # in the order that they run
    file_views: FileViews = field(default_factory=FileViews)
    is_pinning_limited: bool = False
    run_experts: RunExperts | None = None  # set by the worker, once every layer is known
    is_loading_draft: bool = False
    row_requests: RowRequests | None = None  # of the n-gram table

    @property
    def num_trunk_layers(self) -> int:
        """Of `expert_layers`. The draft's follow them."""
        spec = self.checkpoint.spec
        return len(self.expert_layers) - (spec.num_draft_layers if spec.draft else 0)

    @property
    def gguf_dense(self) -> dict[str, Weight]:
        """Of the model that is being loaded: the trunk, or its draft."""
        draft = self.checkpoint.draft
        source = draft.gguf if draft and self.is_loading_draft else self.checkpoint.gguf
        assert source is not None
        return source.dense

    def sources_of(self, prefix: str, parts: Iterable[str]) -> dict[str, Weight]:
        """Of vLLM's layer at `prefix`, which stacks these projections."""
        parent = re.sub(r"^mtp\.layers\.\d+", "mtp.layers.0", prefix).rpartition(".")[0]
        return {name: self.gguf_dense[name] for name in (f"{parent}.{part}.weight" for part in parts)}

    def hold(self, action: Callable[[], object]) -> None:
        """Put a whole layer of experts in RAM, unless there is a budget. If the driver refuses, there is one now."""
        if self.ram_budget is not None:
            return
        with suppress(RamRefused), self.host.for_weights():
            action()
            return
        self.is_pinning_limited = True
        limit = self.host.num_bytes + self.host.pinnable(self.checkpoint.spec.ring_bytes(1, has_draft=True))
        self.ram_budget = limit * 7 // 8  # other programs share the limit
        for layer in self.expert_layers:
            layer.matrices = ()

    def hold_embedding(self, num_bytes: int, source: tuple[Path, int] | None = None) -> HostBytes:
        """In RAM, or on the card if too little can be pinned. `source` is a file and an offset to fill it from."""
        # With no GPU, torch reads the rows, and a mapped file that was cut short would end it with a bus error.
        hold = self.host.map_file if self.device.type == "cuda" else self.host.read_file
        with suppress(RamRefused), self.host.for_weights():
            table = hold(*source, num_bytes) if source else self.host.allocate(num_bytes)
            if self.host.pinnable(RING_BYTES) == RING_BYTES:
                return table
        logger.warning("The driver pins little RAM, so the embedding takes %s of VRAM.", format_size(num_bytes))
        data = torch.empty(num_bytes, dtype=torch.uint8, device=self.device)
        if source:
            data.copy_(HostMemory(None).read_file(*source, num_bytes).data)
        return HostBytes(data, data.data_ptr())
