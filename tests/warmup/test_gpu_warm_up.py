"""The GPU worker's part in a start, on vLLM's real classes with a runner that stands in for a card."""

import gc
from types import SimpleNamespace
from unittest.mock import MagicMock, create_autospec

import pytest
from vllm.v1.worker.gpu import model_runner
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu_worker import Worker

from strata_patches import capture_collections
from strata_vllm.engine.runtime import Stock
from strata_vllm.engine.warmup import sequence


@pytest.fixture
def stock():
    worker = create_autospec(Worker, instance=True)
    worker.model_runner = create_autospec(GPUModelRunner, instance=True)
    worker.model_runner.eplb = MagicMock()
    worker.vllm_config = SimpleNamespace(model_config=SimpleNamespace(enforce_eager=False))
    yield Stock(worker, None, None, None)
    gc.unfreeze()


def test_after_the_rehearsal_only_the_graphs_are_captured(stock):
    sequence._capture(stock)
    assert [call[0] for call in stock.runner.method_calls] == ["eplb.suppress", "capture_model"]


def test_no_garbage_is_collected_during_a_capture(monkeypatch):
    monkeypatch.setattr(model_runner, "freeze_gc_for_cudagraph_capture", model_runner.freeze_gc_for_cudagraph_capture)
    capture_collections.apply()

    with model_runner.freeze_gc_for_cudagraph_capture():
        assert not gc.isenabled()
    assert gc.isenabled()
