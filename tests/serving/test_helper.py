"""A stage with a helper, against transformers. With no GPU both cards are simulated, and the helper is a Turing."""

import uuid
from types import SimpleNamespace

import pytest
import torch

from benchmarks.harness.metrics import metric, wait_until
from tests.support.serving import check_answers, serving
from tests.support.tiny_models import tiny_model

HAS_GPU = torch.cuda.is_available()
STAGE, HELPER = ("0/0", "0/1") if HAS_GPU else ("3", "4")
SLOTS = 60  # that --strata-cache leaves the helper, for 64 experts of 48 KiB

pytestmark = pytest.mark.xdist_group("helper")


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("helper"), tiny_model("qwen35moe" if HAS_GPU else "granitemoe")
    flags = ["--max-model-len", "256", "--strata-cache", f"{48 * SLOTS}KiB", "--strata-cpu-share", "0"]
    if HAS_GPU:
        flags += ["--worker-cls", "tests.support.helped_gpu.HelpedGpuWorker"]
        flags += ["--strata-gpus", "0:4GiB,0:2GiB", "--strata-helpers", "1"]
    else:
        flags += ["--worker-cls", "tests.support.simulated_helper.SimulatedHelpedWorker"]
        flags += ["--max-num-seqs", "1", "--max-num-batched-tokens", "12"]  # vLLM's profiling run is interpreted
    with serving(model.gguf, folder, *flags, env={"FAULTS": str(folder)}) as (server, endpoint):

        def check(cases):
            return check_answers(endpoint, cases, 8 if HAS_GPU else 2, cache_salt=uuid.uuid4().hex)

        def read(name, gpu=HELPER, **labels):
            return metric(server.url, name, gpu=gpu, **labels)

        yield SimpleNamespace(check=check, read=read, cases=model.reference, folder=folder, log=server.log.read_text)


def test_logprobs_match_transformers_with_most_experts_on_the_helper(rig):
    worst = rig.check(rig.cases[:1])
    if HAS_GPU:
        worst = max(worst, rig.check(rig.cases), rig.check(rig.cases * 3))

    print(f"with a helper: worst logprob difference {worst:.3f}")
    wait_until(lambda: rig.read("strata_routed_experts_total") > rig.read("strata_routed_experts_total", STAGE))
    assert rig.read("strata_cache_slots") == SLOTS > 8 * rig.read("strata_cache_slots", STAGE)
    assert rig.read("strata_vram_ledger_bytes", item="slots") == 32 << 20
    assert rig.read("strata_vram_free_bytes") > rig.read("strata_vram_ledger_bytes", item="reserve")
    assert (rig.read("strata_lane_wait_seconds_total", lane="helper") > 0) == HAS_GPU


@pytest.mark.skipif(HAS_GPU, reason="it would starve the other tests' servers")
def test_a_helper_that_runs_low_gives_way_under_its_own_name(rig):
    stage_slots = rig.read("strata_cache_slots", STAGE)

    (rig.folder / "crowded-helper").write_text(str(50 << 20))
    wait_until(lambda: rig.read("strata_cache_pages_shed_total") > 0 == rig.read("strata_cache_slots"))
    assert rig.read("strata_cache_slots", STAGE) == stage_slots
    (rig.folder / "crowded-helper").unlink()

    wait_until(lambda: rig.read("strata_cache_slots") == SLOTS)
    assert rig.log().count("GPU 4 (Pretend) has 50 MiB free") == rig.log().count("under its reserve") == 1
