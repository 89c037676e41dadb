"""What an expert does to a projection's sums. `activation.h` has the same for the CPU's threads."""

import triton
import triton.language as tl

from strata_kernels.experts import gating
from strata_kernels.matmul.tiles import row_bytes
from strata_kernels.quants import types

GELU_TANH, CAPPED_SILU = tl.constexpr(gating.GELU_TANH), tl.constexpr(gating.CAPPED_SILU)
FACTOR_BYTES = tl.constexpr(types.FACTOR_BYTES)


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, PROJECTION: tl.constexpr) -> tl.tensor:
    """Of float32 sums, which have their factors and biases."""
    if PROJECTION.activation.limit > 0:
        up = tl.maximum(tl.minimum(up, PROJECTION.activation.limit), -PROJECTION.activation.limit)
        if PROJECTION.activation.function != CAPPED_SILU:
            gate = tl.minimum(gate, PROJECTION.activation.limit)
    if PROJECTION.activation.offset != 0:
        up += PROJECTION.activation.offset
    steep = gate
    if PROJECTION.activation.function == GELU_TANH:  # (1 + tanh(x)) / 2 is sigmoid(2 * x)
        steep = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)
    elif PROJECTION.activation.slope != 1:
        steep = gate * PROJECTION.activation.slope
    if PROJECTION.activation.function == CAPPED_SILU:
        result = tl.minimum(gate * tl.sigmoid(steep), PROJECTION.activation.limit) * up
    else:
        result = gate * (tl.sigmoid(steep) * up)
    return result


@triton.jit
def load_biases(entry: tl.tensor, rows: tl.tensor, FORMAT: tl.constexpr, PROJECTION: tl.constexpr) -> tl.tensor:
    """Those of these rows of an expert's matrix, to add after its factor. `entry` points at the matrix's address."""
    end = tl.load(entry) + PROJECTION.rows * row_bytes(FORMAT, PROJECTION.columns)
    if PROJECTION.has_factors:
        end += FACTOR_BYTES
    return tl.load(end.to(tl.pointer_type(tl.float32)) + rows, rows < PROJECTION.rows, other=0)
