"""The GPU worker's part in a start, on vLLM's real classes with a runner that stands in for a card."""

import gc
from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
from vllm.platforms import current_platform
from vllm.v1.worker.gpu import model_runner
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from strata_patches import capture_collections
from strata_vllm.engine.gpu_worker import GpuWorker


@pytest.fixture
def worker():
    worker = object.__new__(GpuWorker)
    worker.model_runner = create_autospec(GPUModelRunner, instance=True)
    worker.model_config = SimpleNamespace(enforce_eager=False, seed=0)
    worker.vllm_config = SimpleNamespace(kernel_config=SimpleNamespace(enable_jit_warmup=False))
    yield worker
    gc.unfreeze()


def test_after_the_rehearsal_only_the_graphs_are_captured(worker, monkeypatch):
    monkeypatch.setattr(current_platform, "manual_seed_all", lambda seed: None)

    times = worker._compile_or_warm_up_model()

    assert [call[0] for call in worker.model_runner.method_calls] == ["capture_model"]
    assert times.num_kv_blocks is None


def test_no_garbage_is_collected_during_a_capture(monkeypatch):
    monkeypatch.setattr(model_runner, "freeze_gc_for_cudagraph_capture", model_runner.freeze_gc_for_cudagraph_capture)
    capture_collections.apply()

    with model_runner.freeze_gc_for_cudagraph_capture():
        assert not gc.isenabled()
    assert gc.isenabled()
