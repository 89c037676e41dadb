"""Give each of Mamba-2's prefill kernels one tile, as `delta_net_tiles` does for DeltaNet's.

vLLM asks which tile was picked after each kernel's first launch, and a rehearsal picks none. Its lists are fixed.
"""

from importlib import import_module

from triton import Config

from strata_patches.delta_net_tiles import fix_tile

_PRODUCT = Config({"BLOCK_SIZE_M": 64, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 32}, num_warps=4, num_stages=2)
# By module and kernel. Each fits Turing's 64 KiB of shared memory.
TILES = {
    ("ssd_chunk_state", "_chunk_cumsum_fwd_kernel"): Config({"BLOCK_SIZE_H": 4}),
    ("ssd_chunk_state", "_chunk_state_fwd_kernel"): _PRODUCT,
    ("ssd_state_passing", "_state_passing_fwd_kernel"): Config({"BLOCK_SIZE": 512}),
    ("ssd_bmm", "_bmm_chunk_fwd_kernel"): _PRODUCT,
    # With more stages, Triton compiles a race into it for Hopper.
    ("ssd_chunk_scan", "_chunk_scan_fwd_kernel"): Config(_PRODUCT.kwargs, num_warps=4, num_stages=1),
}


def apply() -> None:
    for (module, kernel), tile in TILES.items():
        fix_tile(import_module(f"vllm.model_executor.layers.mamba.ops.{module}"), kernel, tile)
