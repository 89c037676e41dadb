"""One layer's routed experts on the host: where they lie in the model's files, and their copy in RAM if it is whole."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from strata_kernels.experts.compute import ExpertShape
from strata_kernels.experts.gating import SWIGLU, Activation
from strata_kernels.native.structures import StoredMatrix
from strata_kernels.quants.types import QuantType
from strata_vllm.device.host_memory import HostBytes, HostMemory
from strata_vllm.formats import repacking
from strata_vllm.formats.gguf.experts import ExpertMatrices, LayerExperts
from strata_vllm.models.common.quantized_model import Experts, endings_of

MOST_READERS = 12


@dataclass(frozen=True)
class HostMatrices:
    """One projection of every expert. Expert e's matrix starts `offset + e * stride` into `memory`."""

    memory: HostBytes
    offset: int
    stride: int
    num_rows: int
    num_bytes: int  # of its blocks, which a factor and biases may follow
    qtype: QuantType

    def blocks(self, expert: int) -> torch.Tensor:
        return self.memory.data[self.offset + expert * self.stride :][: self.num_bytes].view(self.num_rows, -1)

    def addresses(self, num_experts: int) -> np.ndarray:
        """[2, experts]: for the host, and for the device."""
        starts = np.array([self.memory.data.data_ptr(), self.memory.device_address])
        return starts[:, None] + self.offset + np.arange(num_experts) * self.stride


@dataclass
class HostExperts:
    shape: ExpertShape
    num_experts: int
    matrices: tuple[HostMatrices, ...] = ()  # gate, up, down; none if RAM holds only some experts
    source: LayerExperts | None = None  # if a GGUF has them as they are used
    stored: Experts = ()  # if they are repacked as they are read
    paths: np.ndarray = field(init=False)  # [3, experts]; None for a matrix that is not in a file as it is used
    offsets: np.ndarray = field(init=False)

    def __post_init__(self) -> None:
        self.paths = np.full((3, self.num_experts), None, dtype=object)
        self.offsets = np.zeros((3, self.num_experts), dtype=np.int64)

    @classmethod
    def in_gguf(cls, source: LayerExperts, activation: Activation = SWIGLU) -> "HostExperts":
        gate, up, down = source.gate, source.up, source.down
        if source.is_repacked:
            return cls.repacked((gate.each(), up.each(), down.each()), activation)
        shape = ExpertShape(gate.columns, gate.rows, gate.qtype, up.qtype, down.qtype, activation=activation)
        layer = cls(shape, gate.num_experts, source=source)
        for index, matrices in enumerate((gate, up, down)):
            layer.paths[index] = matrices.path
            layer.offsets[index] = matrices.offset + np.arange(layer.num_experts) * matrices.stride
        return layer

    @classmethod
    def repacked(cls, stored: Experts, activation: Activation = SWIGLU) -> "HostExperts":
        gate, up, down = (matrices[0] for matrices in stored)
        shape = ExpertShape(
            gate.shape[1], gate.shape[0], gate.qtype, up.qtype, down.qtype, *endings_of(stored), activation
        )
        layer = cls(shape, len(stored[0]), stored=stored)
        layer.paths[:] = [[matrix.path for matrix in matrices] for matrices in stored]
        return layer

    @property
    def files(self) -> set[Path]:
        return (set(self.paths.flat) - {None}).union(*map(repacking.files_of, self.stored))

    def hold(self, host: HostMemory) -> None:
        """Every expert, from its files."""
        if self.source:
            return self.hold_gguf(self.source, host)
        self.allocate(host)
        addresses = [matrices.addresses(self.num_experts)[0].tolist() for matrices in self.matrices]
        with repacking.opened(self.files) as fds, ThreadPoolExecutor(MOST_READERS) as readers:

            def read(expert: int) -> None:
                for targets, matrices in zip(addresses, self.stored, strict=True):
                    factor = repacking.read_factor(matrices[expert], fds) if self.shape.has_factors else None
                    repacking.read_into(targets[expert], matrices[expert], fds, factor, addresses[1][expert])

            list(readers.map(read, range(self.num_experts)))

    def describe_stored(self, fds: repacking.Descriptors) -> ctypes.Array:
        """For the C layer to read them by, [3, experts]. `fds` may be for direct reads."""
        matrices = [matrix for each in self.stored for matrix in each]
        with repacking.opened(self.files) as plain:
            factors = [repacking.read_factor(each, plain) if self.shape.has_factors else None for each in matrices]
        described = (repacking.describe(each, fds, factor) for each, factor in zip(matrices, factors, strict=True))
        return (StoredMatrix * len(matrices))(*described)

    def hold_gguf(self, source: LayerExperts, host: HostMemory) -> None:
        def hold(first: ExpertMatrices) -> HostBytes:
            return host.map_file(first.path, first.offset, first.num_experts * first.stride)

        def describe(matrices: ExpertMatrices, memory: HostBytes, offset: int = 0) -> HostMatrices:
            return HostMatrices(memory, offset, matrices.stride, matrices.rows, matrices.matrix_bytes, matrices.qtype)

        gate, up, gates = source.gate, source.up, hold(source.gate)
        is_fused = gate.stride > gate.matrix_bytes
        ups = describe(up, gates, gate.matrix_bytes) if is_fused else describe(up, hold(up))
        self.matrices = describe(gate, gates), ups, describe(source.down, hold(source.down))

    def allocate(self, host: HostMemory) -> "HostExperts":
        shape = self.shape
        rows, qtypes = (shape.width, shape.width, shape.hidden), (shape.gate, shape.up, shape.down)
        count = shape.hidden * shape.width
        self.matrices = tuple(
            HostMatrices(host.allocate(self.num_experts * size), 0, size, num_rows, qtype.num_bytes(count), qtype)
            for num_rows, size, qtype in zip(rows, shape.matrix_bytes, qtypes, strict=True)
        )
        return self

    def blocks(self, expert: int) -> list[tuple[torch.Tensor, QuantType]]:
        return [(matrices.blocks(expert), matrices.qtype) for matrices in self.matrices]
