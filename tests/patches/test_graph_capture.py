"""vLLM's own loop of captures, with a failure in it. No graph is really made."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu import cudagraph_utils
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor, CudaGraphManager

from strata_patches import graph_capture

PIECES = [BatchExecutionDescriptor(CUDAGraphMode.PIECEWISE, size, None) for size in (64, 8)]
WHOLE = [BatchExecutionDescriptor(CUDAGraphMode.FULL, size, size, 1) for size in (16, 4)]


@pytest.mark.parametrize("failing", [(), (64,), (8, 16), (64, 8, 4)])
def test_sizes_that_fail_run_without_a_graph_and_the_others_keep_theirs(failing, monkeypatch):
    for name in ("capture", "dispatch"):
        monkeypatch.setattr(CudaGraphManager, name, getattr(CudaGraphManager, name))
    for name in ("graph_capture", "capture_pool", "get_offloader", "current_stream"):
        monkeypatch.setattr(
            cudagraph_utils,
            name,
            MagicMock(return_value=nullcontext(MagicMock()) if "capture" in name else MagicMock()),
        )
    monkeypatch.setattr(cudagraph_utils, "is_global_first_rank", lambda: False)
    for name in ("current_stream", "CUDAGraph"):
        monkeypatch.setattr(torch.cuda, name, object)
    monkeypatch.setattr(torch.cuda, "graph", lambda *args, **kwargs: nullcontext())
    monkeypatch.setattr(graph_capture, "_leave_capture", lambda *args: None)
    manager, entries, reported = object.__new__(CudaGraphManager), {}, []
    vars(manager).update(
        _capture_descs={CUDAGraphMode.PIECEWISE: PIECES, CUDAGraphMode.FULL: WHOLE}, graphs={}, use_breakable_cg=True,
        breakable_cg_runner=SimpleNamespace(entries=entries), _decode_descs={}, _lora_dispatch_map={},
        _candidates={(desc.num_tokens, 0): [desc] for desc in PIECES + WHOLE},
    )  # fmt: skip
    unused = ("device", "pool", "vllm_config", "compilation_config", "max_num_reqs", "ubatch_runner")
    vars(manager).update(dict.fromkeys((*unused, "_max_full_descs_to_capture", "_capture_mem_samples")))

    def create_forward(desc):
        def forward(mode):
            if mode == CUDAGraphMode.PIECEWISE:
                entries[desc] = SimpleNamespace(batch_descriptor=desc, capture=desc.num_tokens not in failing or None)
            if mode != CUDAGraphMode.NONE and desc.num_tokens in failing:
                raise RuntimeError("rejected")

        return forward

    graph_capture.apply(lambda num_tokens, error: reported.append(num_tokens))
    manager.capture(create_forward)

    assert reported == list(failing)
    for desc in PIECES + WHOLE:
        mode = manager.dispatch(desc.num_reqs or 1, desc.num_tokens, desc.uniform_token_count, 0).cg_mode
        assert mode == (CUDAGraphMode.NONE if desc.num_tokens in failing else desc.cg_mode)
