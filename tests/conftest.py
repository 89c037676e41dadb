"""Kernels run on the GPU where there is one, and in Triton's interpreter elsewhere."""

import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
os.environ["VLLM_NO_USAGE_STATS"] = "1"
os.environ["USE_HUB_KERNELS"] = "NO"  # references come from transformers' own code, not from kernels that it downloads
# Tests share few cores, and OpenMP's threads spin for each other there: a ten-second job then takes minutes.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

    from strata_patches import interpreter_bf16, interpreter_builtins

    interpreter_bf16.apply()
    interpreter_builtins.apply()


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="with no GPU, also run the tests that CI has no time for")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA device")
    config.addinivalue_line("markers", "slow: with no GPU, it runs only with --slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("slow") and not (HAS_GPU or item.config.getoption("slow")):
        pytest.skip("needs --slow")


@pytest.fixture
def device():
    return torch.device("cuda:0" if HAS_GPU else "cpu")
