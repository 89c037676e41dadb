"""One layer's routed experts in RAM. VRAM only ever holds copies, so eviction writes nothing back."""

from dataclasses import dataclass

import numpy as np
import torch

from strata_kernels.experts import ExpertShape
from strata_kernels.quant_types import QuantType
from strata_vllm.gguf import ExpertMatrices, LayerExperts
from strata_vllm.memory.host import HostBytes, HostMemory


@dataclass(frozen=True)
class HostMatrices:
    """One projection of every expert. Expert e's matrix starts `offset + e * stride` into `memory`."""

    memory: HostBytes
    offset: int
    stride: int
    num_rows: int
    num_bytes: int
    qtype: QuantType

    def blocks(self, expert: int) -> torch.Tensor:
        return self.memory.data[self.offset + expert * self.stride :][: self.num_bytes].view(self.num_rows, -1)

    def host_address(self, expert: int) -> int:
        return self.memory.data.data_ptr() + self.offset + expert * self.stride

    def device_addresses(self, num_experts: int) -> np.ndarray:
        return self.memory.device_address + self.offset + np.arange(num_experts) * self.stride


@dataclass(frozen=True)
class HostExperts:
    shape: ExpertShape
    num_experts: int
    matrices: tuple[HostMatrices, ...]  # gate, up, down

    @classmethod
    def from_gguf(cls, source: LayerExperts, host: HostMemory) -> "HostExperts":
        gate, up, down = source.gate, source.up, source.down

        def hold(first: ExpertMatrices) -> HostBytes:
            return host.map_file(first.path, first.offset, first.num_experts * first.stride)

        def describe(matrices: ExpertMatrices, memory: HostBytes, offset: int = 0) -> HostMatrices:
            return HostMatrices(memory, offset, matrices.stride, matrices.rows, matrices.matrix_bytes, matrices.qtype)

        gates = hold(gate)
        is_fused = gate.stride > gate.matrix_bytes
        ups = describe(up, gates, gate.matrix_bytes) if is_fused else describe(up, hold(up))
        shape = ExpertShape(gate.columns, gate.rows, gate.qtype, up.qtype, down.qtype)
        return cls(shape, gate.num_experts, (describe(gate, gates), ups, describe(down, hold(down))))

    @classmethod
    def empty(cls, shape: ExpertShape, num_experts: int, host: HostMemory) -> "HostExperts":
        layouts = zip(
            (shape.width, shape.width, shape.hidden),
            shape.matrix_bytes,
            (shape.gate, shape.up, shape.down),
            strict=True,
        )
        matrices = (
            HostMatrices(host.allocate(num_experts * size), 0, size, rows, size, qtype) for rows, size, qtype in layouts
        )
        return cls(shape, num_experts, tuple(matrices))

    def blocks(self, expert: int) -> list[tuple[torch.Tensor, QuantType]]:
        return [(matrices.blocks(expert), matrices.qtype) for matrices in self.matrices]
