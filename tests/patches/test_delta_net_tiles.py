from types import SimpleNamespace

import pytest
import triton
from vllm.third_party.flash_linear_attention.ops import chunk_o

from strata_patches import delta_net_tiles


@pytest.mark.parametrize(("version", "num_left"), [("3.6.0", 3), ("3.8.0", 4)])
def test_the_wrongly_compiled_tile_goes_on_triton_3_6_alone(version, num_left, monkeypatch):
    tiles = [triton.Config({"BK": 64, "BV": width}, num_warps=warps) for width in (64, 32) for warps in (2, 4)]
    tuner = triton.autotune(tiles, key=[])(idle_kernel)
    monkeypatch.setattr(chunk_o, "chunk_fwd_kernel_o", SimpleNamespace(fn=tuner))  # with no GPU, vLLM's is a stub
    monkeypatch.setattr(triton, "__version__", version)

    delta_net_tiles.apply()

    assert tuner.configs == tiles[:num_left]


@triton.jit
def idle_kernel():
    pass
