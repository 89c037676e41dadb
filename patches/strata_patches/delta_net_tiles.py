"""Keep vLLM's autotuner off a tile of Gated DeltaNet's output kernel that Triton 3.6 compiles wrongly for Hopper.

With heads of 64, its ptxas builds a shared-memory address from a register that nothing has written. The autotuner may
well pick that tile, and a later prompt then dies of an illegal memory access. The tiles are a fixed list.
"""

import triton
from triton.runtime.autotuner import Autotuner

from strata_patches.replace import require


def apply() -> None:
    if not triton.__version__.startswith("3.6."):
        return
    from vllm.third_party.flash_linear_attention.ops.chunk_o import chunk_fwd_kernel_o

    tuner = chunk_fwd_kernel_o.fn
    require(isinstance(tuner, Autotuner), "Gated DeltaNet's output kernel")
    tuner.configs = [each for each in tuner.configs if (each.kwargs, each.num_warps) != ({"BK": 64, "BV": 32}, 4)]
