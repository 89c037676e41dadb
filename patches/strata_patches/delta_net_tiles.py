"""Give each of Gated DeltaNet's prefill kernels one tile, in place of vLLM's autotuning.

Tuning compiles 76 kernels or more at the first start, and times them on 64 tokens, which says little about a prompt.
It may also pick a tile of the output kernel that Triton 3.6 compiles wrongly for Hopper. The lists are fixed in vLLM.
"""

from importlib import import_module

from triton import Config
from triton.runtime.autotuner import Autotuner

from strata_patches.replace import require

# By module and kernel. Each fits Turing's 64 KiB of shared memory.
TILES = {
    ("cumsum", "chunk_local_cumsum_scalar_kernel"): Config({}, num_warps=2),
    ("chunk_scaled_dot_kkt", "chunk_scaled_dot_kkt_fwd_kernel"): Config({"BK": 64}, num_warps=4, num_stages=2),
    ("solve_tril", "merge_16x16_to_64x64_inverse_kernel"): Config({}, num_warps=2, num_stages=2),
    ("wy_fast", "recompute_w_u_fwd_kernel"): Config({}, num_warps=4, num_stages=2),
    ("chunk_delta_h", "chunk_gated_delta_rule_fwd_kernel_h_blockdim64"): Config({"BV": 64}, num_warps=4, num_stages=2),
    ("chunk_o", "chunk_fwd_kernel_o"): Config({"BK": 64, "BV": 128}, num_warps=4, num_stages=2),
}


def apply() -> None:
    for (module, kernel), tile in TILES.items():
        fix_tile(import_module(f"vllm.third_party.flash_linear_attention.ops.{module}"), kernel, tile)


def fix_tile(module: object, kernel: str, tile: Config) -> None:
    tuner = getattr(module, kernel)
    tuner = tuner if isinstance(tuner, Autotuner) else tuner.fn
    require(isinstance(tuner, Autotuner) and tuner.configs[0].kwargs.keys() == tile.kwargs.keys(), kernel)
    tuner.configs = [tile]
