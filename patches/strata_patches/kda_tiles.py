"""Give each of Kimi Delta Attention's prefill kernels one tile, as `delta_net_tiles` does for those that they share.

Tuning would compile some 80 kernels at the first start. The lists are fixed in vLLM.
"""

from triton import Config
from vllm.models.glm5next.nvidia.ops.third_party.kda import kernels

from strata_patches import delta_net_tiles

TILES = {
    "chunk_kda_scaled_dot_kkt_fwd_kernel_intra_sub_inter": Config({"BK": 64}, num_warps=4, num_stages=2),
    "chunk_kda_scaled_dot_kkt_fwd_kernel_intra_sub_intra": Config({}, num_warps=2),
    "recompute_w_u_fwd_kernel": Config({}, num_warps=4, num_stages=2),
    "chunk_gla_fwd_kernel_o": Config({"BK": 64, "BV": 128}, num_warps=4, num_stages=2),
    "kda_gate_cumsum_fwd_kernel": Config({"BD": 32}, num_warps=4),
}


def apply() -> None:
    delta_net_tiles.apply()
    for name, tile in TILES.items():
        delta_net_tiles.fix_tile(kernels, name, tile)
