"""Kernels compile for users' cards, within their shared memory, on a machine that has none of them."""

import json
import os
import subprocess
import sys

import pytest
import triton

from benchmarks.harness.server import ROOT
from strata_kernels.int8 import product
from strata_kernels.quants import types as quant_types
from tests.support.stand_in_machine import stand_in_environment

SHARED_KIB = {80: 163, 86: 99, 89: 99, 120: 99}  # the most for one block, from CUDA's programming guide
TYPED_KERNELS = 13
PACK_TYPES = {
    86: ["Q4_K"],
    120: ["IQ3_S"],
    80: ["Q6_K", "IQ3_XXS", "IQ4_NL", "BF16", "FP8_128"],
    89: ["IQ2_S", "Q5_1", "Q2_0", "Q8_0", "NVFP4"],
}
# A thread's, on any card with Triton 3.8, in long prompts. With twice the warps it would take 88 KiB of shared memory.
MOST_SPILLED_BYTES = {"_expert_matmul": {"IQ3_XXS": 24, "IQ3_S": 8}}
TURING_SHARED_KIB, HELPER_KERNELS = 64, 9


def compile_for(capability, names, module="cross_compile", env=None):
    env = env or {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", f"tests.support.{module}", str(capability), *names]
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]


@pytest.mark.parametrize("capability", [86, 120, *(pytest.param(each, marks=pytest.mark.slow) for each in (80, 89))])
def test_kernels_compile_and_fit(capability):
    names = list(quant_types.BY_NAME)
    if not os.environ.get("STRATA_COMPILE_ALL"):  # the whole table takes half an hour
        names = PACK_TYPES[capability]

    kernels = compile_for(capability, names)

    for name in names:
        has_tall_kernel = not quant_types.BY_NAME[name].is_float
        assert sum(kernel["type"] == name for kernel in kernels) == TYPED_KERNELS + 2 * has_tall_kernel
    assert [kernel for kernel in kernels if kernel["shared"] > SHARED_KIB[capability] * 1024] == []
    if not triton.__version__.startswith("3.6"):  # which allots registers otherwise, and which no user has
        for kernel in kernels:
            assert kernel["stack"] <= MOST_SPILLED_BYTES.get(kernel["kernel"], {}).get(kernel["type"], 0), kernel
    staging = [kernel for kernel in kernels if kernel["copied"]]
    assert {kernel["type"] for kernel in staging} >= {name for name in names if name.startswith(("IQ2", "IQ3"))}
    assert [kernel for kernel in staging if kernel["shared"] > 48 * 1024] == []  # more needs a launch to ask for it


@pytest.mark.slow
@pytest.mark.parametrize("capability", [86, 120])
def test_experts_with_biases_and_clamps_compile_and_fit(capability):
    kernels = compile_for(capability, ["BIASED"])

    assert kernels and all(kernel["shared"] <= SHARED_KIB[capability] * 1024 for kernel in kernels)
    assert triton.__version__.startswith("3.6") or not any(kernel["stack"] for kernel in kernels)


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "name"), [(86, "IQ2_S"), (89, "Q4_K"), (120, "Q6_K")])
def test_int8_kernels_compile_and_two_programs_fit_an_sm(capability, name):
    covered = [name for name, qtype in quant_types.BY_NAME.items() if product.covers(qtype)]
    names = covered if os.environ.get("STRATA_COMPILE_ALL") else [name]

    kernels = [kernel for kernel in compile_for(capability, ["INT8", *names]) if kernel["kernel"].endswith("int8")]

    assert len(kernels) == 3 * len(names)
    assert [kernel for kernel in kernels if kernel["shared"] > 48 * 1024] == []
    assert triton.__version__.startswith("3.6") or [kernel for kernel in kernels if kernel["stack"] > 96] == []


@pytest.mark.slow
@pytest.mark.parametrize("capability", [86, 120])
def test_attention_over_pools_and_latents_compiles_and_fits(capability):
    kernels = compile_for(capability, ["ATTENTION"])

    assert kernels and all(kernel["shared"] <= SHARED_KIB[capability] * 1024 for kernel in kernels)
    assert len({kernel["hash"] for kernel in kernels if kernel["kernel"] == "_attend_expanded"}) == 2  # one a model
    with_sines = ("_rotate", "_pool")  # CUDA's reduces a large angle in local memory
    most_spilled = {"_attend_expanded": 160}  # smaller tiles would not spill, but are slower
    for kernel in kernels:
        assert kernel["kernel"] in with_sines or kernel["stack"] <= most_spilled.get(kernel["kernel"], 0), kernel


def test_a_helpers_kernels_compile_and_fit_on_turing():
    names = list(quant_types.BY_NAME) if os.environ.get("STRATA_COMPILE_ALL") else ["Q2_0"]

    kernels = compile_for(75, names)

    assert all(sum(kernel["type"] == name for kernel in kernels) == HELPER_KERNELS for name in names)
    assert [kernel for kernel in kernels if kernel["shared"] > TURING_SHARED_KIB * 1024] == []


WITHOUT_BFLOAT16 = ["qwen3", "qwen3.6", "glm-4.5", "granite4-mamba"]
EVERY_SHAPE = [
    *WITHOUT_BFLOAT16,
    "gpt-oss",
    "gemma4-window",
    "gemma4-whole",
    "latent",
    "flash-next",
    "flash-next-index",
]


@pytest.mark.parametrize(
    ("capability", "shapes"),
    [
        (89, ["latent", "flash-next-index", "granite4-mamba"]),
        pytest.param(75, WITHOUT_BFLOAT16, marks=pytest.mark.slow),
        *(pytest.param(each, EVERY_SHAPE, marks=pytest.mark.slow) for each in (86, 89, 120)),
    ],
)
def test_vllms_attention_fits_at_the_published_sizes(capability, shapes, tmp_path):
    card = stand_in_environment(f"{capability}:12", tmp_path)

    kernels = compile_for(capability, shapes, "cross_compile_attention", card)

    assert {kernel["shape"] for kernel in kernels} == set(shapes)
    assert [each for each in kernels if each["shared"] > SHARED_KIB.get(capability, TURING_SHARED_KIB) * 1024] == []
