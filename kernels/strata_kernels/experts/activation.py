"""What an expert does between its projections. `activation.h` has the same for the CPU's threads."""

import triton
import triton.language as tl

NAME = "silu"  # of the gate, as configs and vLLM name it


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate * (tl.sigmoid(gate) * up)
