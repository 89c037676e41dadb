"""Two stages on simulated cards, with a driver that pins next to nothing and a host that is late for each in turn."""

import uuid

import pytest
import torch

from tests.support.serving import check_answers, serving
from tests.support.tiny_models import tiny_model


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="test_weak_hosts.py has a real card's")
def test_stages_with_small_rings_and_late_hosts_match_transformers(tmp_path):
    model = tiny_model("qwen35moe")
    flags = ["--worker-cls", "tests.support.simulated_card.LittlePinningSimulatedWorker", "--strata-split", "2"]
    flags += ["--max-model-len", "256", "--max-num-seqs", "2", "--strata-cache", "256KiB", "--strata-cpu-threads", "2"]
    with serving(model.gguf, tmp_path, *flags, env={"FAULTS": str(tmp_path)}) as (server, endpoint):
        for stage in range(2):
            (tmp_path / f"late-host-{stage}").write_text("1")

            check_answers(endpoint, model.reference[stage : stage + 1], 4, cache_salt=uuid.uuid4().hex)

            assert f"GPU {3 + stage} (Pretend) waited 1.5 s for the disk" in server.log.read_text()
        assert server.log.read_text().count("so the embedding takes") == 1
        assert server.log.read_text().count("The driver pins no more") == 2
