"""Layers of a real size on a real card, with a host that is late or that pins little.

STRATA_TEST_PACK may name a pack that `benchmarks.pack.make --layers 4` has already written.
"""

import os
import random
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from benchmarks.harness.server import ROOT
from tests.support.serving import TOLERANCE, serving

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("weak-hosts")]

LENGTHS = (12, 200, 1500)  # a step of each kind
PROMPTS = [random.Random(length).choices(range(100, 900), k=length) for length in LENGTHS]


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    if not (pack := os.environ.get("STRATA_TEST_PACK")):
        pack = tmp_path_factory.mktemp("pack") / "pack.gguf"
        subprocess.run([sys.executable, "-m", "benchmarks.pack.make", pack, "--layers", "4"], cwd=ROOT, check=True)

    @contextmanager
    def start(worker):
        folder = tmp_path_factory.mktemp(worker)
        flags = "--worker-cls", f"tests.support.little_pinning.{worker}", "--max-model-len", "4096"
        flags += "--strata-gpus", "0:12GiB", "--strata-cache", "128MiB", "--strata-cpu-share", "0.5"
        flags += "--strata-mtp", str(pack)
        with serving(pack, folder, *flags, env={"FAULTS": str(folder)}) as (server, endpoint):
            yield folder, server, endpoint

    return start


@pytest.fixture(scope="module")
def usual(serve):
    """Answers with everything pinned: on time, and then with a late host."""
    with serve("LateWorker") as (folder, server, endpoint):
        on_time = answers(endpoint, PROMPTS)
        (folder / "late-host-0").write_text("1")
        return on_time, answers(endpoint, PROMPTS), server.log.read_text()


def answers(endpoint, prompts, num_at_once=1):
    with ThreadPoolExecutor(num_at_once) as pool:
        return list(
            pool.map(lambda each: endpoint.complete(each, 24, logprobs=3, cache_salt=uuid.uuid4().hex), prompts)
        )


def check(found, expected):
    """A pack's tokens are right even with wrong experts. Its logprobs are not."""
    assert [each.tokens for each in found] == [each.tokens for each in expected]
    pairs = (
        pair for both in zip(found, expected, strict=True) for pair in zip(*(c.logprobs for c in both), strict=True)
    )
    worst = max(abs(ours[token] - theirs[token]) for ours, theirs in pairs for token in ours.keys() & theirs.keys())
    print(f"worst logprob difference {worst:.3f}")
    assert worst < TOLERANCE


def test_a_late_host_changes_no_answer(usual):
    on_time, late, log = usual

    assert log.count("waited 1.5 s for") == 1
    check(late, on_time)


def test_512_mib_of_pinned_ram_change_no_answer(serve, usual):
    with serve("LittlePinningWorker") as (folder, server, endpoint):
        check(answers(endpoint, PROMPTS), usual[0])
        check(answers(endpoint, PROMPTS[:1] * 8, num_at_once=8), usual[0][:1] * 8)
        (folder / "late-host-0").write_text("1")
        check(answers(endpoint, PROMPTS), usual[0])

        assert "The driver pins no more" in server.log.read_text()
        assert server.log.read_text().count("waited 1.5 s for") == 1
