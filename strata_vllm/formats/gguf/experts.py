"""Where each routed expert's packed matrices lie in the model's files."""

from dataclasses import dataclass, replace
from pathlib import Path

from strata_kernels.quants.types import QuantType, ending_bytes
from strata_vllm.formats.gguf.header import FileTensor
from strata_vllm.formats.gguf.inventory import Inventory
from strata_vllm.formats.scaling import Scaling, Stored


@dataclass(frozen=True)
class ExpertMatrices:
    """One projection of a layer's experts. Expert e's matrix is the `matrix_bytes` at `offset + e * stride`."""

    path: Path
    offset: int
    stride: int
    num_experts: int
    rows: int
    columns: int
    qtype: QuantType
    name: str
    factors: Stored | None  # from the first expert's on
    biases: Stored | None = None  # likewise

    @property
    def matrix_bytes(self) -> int:
        return self.qtype.num_bytes(self.rows * self.columns)

    def each(self) -> tuple[FileTensor, ...]:
        shape, factors, biases = (self.rows, self.columns), self.factors, self.biases
        scalings = (
            Scaling(factors.item(expert) if factors else None, biases=biases.item(expert) if biases else None)
            for expert in range(self.num_experts)
        )
        return tuple(
            FileTensor(self.name, self.path, self.offset + expert * self.stride, shape, self.qtype, scaling)
            for expert, scaling in enumerate(scalings)
        )


@dataclass(frozen=True)
class LayerExperts:
    gate: ExpertMatrices
    up: ExpertMatrices
    down: ExpertMatrices

    @property
    def has_factors(self) -> bool:
        return any(matrices.factors for matrices in (self.gate, self.up, self.down))

    @property
    def is_repacked(self) -> bool:
        """They are then copied into RAM, each with its factor or its biases, and not used where they lie."""
        return self.has_factors or self.gate.biases is not None

    @property
    def num_bytes(self) -> int:
        return sum(
            each.num_experts * (each.matrix_bytes + ending_bytes(each.rows, self.has_factors, each.biases is not None))
            for each in (self.gate, self.up, self.down)
        )

    def in_runs(self, size: int) -> list["LayerExperts"]:
        """As several layers of `size` experts each."""

        def run(matrices: ExpertMatrices, first: int) -> ExpertMatrices:
            factors, biases = (each.items_from(first) if each else None for each in (matrices.factors, matrices.biases))
            offset = matrices.offset + first * matrices.stride
            return replace(matrices, offset=offset, num_experts=size, factors=factors, biases=biases)

        starts = run_starts(self.gate.num_experts, size)
        return [LayerExperts(run(self.gate, first), run(self.up, first), run(self.down, first)) for first in starts]


def run_starts(num_experts: int, size: int) -> list[int]:
    """The first expert of each run. The last run ends with the last expert, so it may overlap the one before."""
    return [min(first, num_experts - size) for first in range(0, num_experts, size)]


def take_experts(
    inventory: Inventory, layer: int, num_experts: int, width: int, hidden: int, has_biases: bool = False
) -> LayerExperts:
    def take(name: str, rows: int, columns: int) -> FileTensor:
        return inventory.take(f"blk.{layer}.ffn_{name}_exps.weight", (num_experts, rows, columns))

    if f"blk.{layer}.ffn_gate_up_exps.weight" in inventory:
        fused = take("gate_up", 2 * width, hidden)
        gate, up = _matrices(fused, width), _matrices(fused, width, first_row=width)
    else:
        gate, up = _matrices(take("gate", width, hidden), width), _matrices(take("up", width, hidden), width)
    matrices = {"gate": gate, "up": up, "down": _matrices(take("down", hidden, width), hidden)}
    for name, each in matrices.items() if has_biases else ():
        biases = inventory.take_floats(f"blk.{layer}.ffn_{name}_exps.bias", (num_experts, each.rows))
        matrices[name] = replace(each, biases=biases)
    return LayerExperts(**matrices)


def _matrices(tensor: FileTensor, rows: int, first_row: int = 0) -> ExpertMatrices:
    num_experts, _, columns = tensor.shape
    offset = tensor.offset + tensor.qtype.num_bytes(first_row * columns)
    stride, factors = tensor.num_bytes // num_experts, tensor.scaling.factor if tensor.scaling else None
    return ExpertMatrices(tensor.path, offset, stride, num_experts, rows, columns, tensor.qtype, tensor.name, factors)
