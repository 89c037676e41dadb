"""Flash-Next's own state on disk: the sparse index, the n-gram layer's convolution and the recurrent state."""

from types import SimpleNamespace

import pytest
import torch

from tests.support.conversations import (
    SPARSE_LENGTH,
    error_with_wrong_state,
    long_cases,
    saving,
    spans_in,
    sparse_model,
)
from tests.support.serving import TOLERANCE

HAS_GPU = torch.cuda.is_available()
WORKER = () if HAS_GPU else ("--worker-cls", "tests.support.quick_flash_next.QuickWorker")
FLAGS = ("--max-model-len", str(SPARSE_LENGTH + 100), *WORKER)


@pytest.mark.slow
def test_two_stages_with_drafts_restore_what_one_saved(tmp_path):
    model = sparse_model(tmp_path / "model")
    (case,) = long_cases(model, SPARSE_LENGTH)
    shared = SimpleNamespace(folder=tmp_path, model=model)

    with saving(shared, None, "--strata-mtp", "off", *FLAGS) as rig:
        assert rig.restores(case) == 0

    with saving(shared, "1", "--strata-draft-tokens", "1", *FLAGS) as rig:
        assert rig.restores(case) > 0.9 * SPARSE_LENGTH
        for layer in ("1.ple", "2.linear_attn", "3.self_attn.indexer.compressed_key_cache"):
            entries = [entry for span in spans_in(tmp_path) for entry in span.glob(f"model.layers.{layer}")]
            assert error_with_wrong_state(rig, case, entries) > TOLERANCE, layer
