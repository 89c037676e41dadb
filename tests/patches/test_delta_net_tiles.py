import json
import os
import subprocess
import sys

import pytest

from benchmarks.harness.server import ROOT

# With no GPU, vLLM would give its kernels a stub of Triton.
COMPILE = """
import json, sys, torch, triton
from tests.support.cross_compile import compile_instead_of_launching

shared = {}
note = lambda kernel: shared.setdefault(kernel.name, []).append(kernel.metadata.shared)
compile_instead_of_launching(int(sys.argv[1]), note)
import vllm.triton_utils
vllm.triton_utils.triton, vllm.triton_utils.tl = triton, triton.language
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
current_platform.get_device_name = lambda index: "NVIDIA GeForce"
current_platform.get_device_capability = lambda index=0: DeviceCapability(*divmod(int(sys.argv[1]), 10))
from strata_patches import delta_net_tiles
from vllm.third_party.flash_linear_attention.ops.chunk import chunk_gated_delta_rule_fwd

delta_net_tiles.apply()
dtype = getattr(torch, sys.argv[2])
k, v, gate = torch.zeros(1, 64, 16, 128, dtype=dtype), torch.zeros(1, 64, 48, 128, dtype=dtype), torch.zeros(1, 64, 48)
ends = torch.tensor([0, 64], dtype=torch.int32)
places = {"cu_seqlens": ends, "chunk_indices": torch.zeros(1, 2, dtype=torch.int32), "chunk_offsets": ends // 64}
chunk_gated_delta_rule_fwd(k, k, v, gate, gate, 1.0, torch.zeros(1, 48, 128, 128), True, **places)
print(json.dumps(shared))
"""


@pytest.mark.parametrize(
    ("capability", "dtype", "most_kib"),
    [
        pytest.param(75, "float16", 64, marks=pytest.mark.slow),
        (86, "bfloat16", 99),
        pytest.param(120, "bfloat16", 99, marks=pytest.mark.slow),
    ],
)
def test_each_kernel_compiles_once_and_fits_the_card(capability, dtype, most_kib):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-c", COMPILE, str(capability), dtype]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]

    shared = json.loads(done.stdout.splitlines()[-1])

    print(shared)
    assert len(shared) == 6
    assert all(len(variants) == 1 and variants[0] <= most_kib << 10 for variants in shared.values())
