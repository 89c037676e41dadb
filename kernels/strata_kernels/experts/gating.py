"""Describes what an expert does between its projections. Imports nothing heavy, so that header checks stay quick."""

from typing import NamedTuple

SILU, GELU_TANH, CAPPED_SILU = range(3)  # as native.h numbers them


class Activation(NamedTuple):
    """`function(gate) * (up + offset)`.

    With a limit, up is first clamped to within it, and gate to below it. CAPPED_SILU clamps its result, not the gate.
    """

    function: int = SILU
    limit: float = 0.0  # 0 for none
    slope: float = 1.0  # SiLU is gate * sigmoid(slope * gate)
    offset: float = 0.0


SWIGLU = Activation()
