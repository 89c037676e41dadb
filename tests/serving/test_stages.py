"""Models cut into stages, against transformers. On a GPU, the stages are capped parts of device 0."""

import os
import re
import signal
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from benchmarks.harness.endpoint import EndpointError
from benchmarks.harness.metrics import metric, scrape, wait_until
from strata_vllm.experts.profile import read_profile
from tests.support.serving import check_answers, serving
from tests.support.tiny_drafts import CYCLE
from tests.support.tiny_models import NUM_EXPERTS, tiny_drafted, tiny_model

HAS_GPU = torch.cuda.is_available()
RESTLESS = ("--scheduler-cls", "tests.support.draft_schedulers.SteadilyRestlessScheduler")
LABELS = ["0/0", "0/1", "0/2"] if HAS_GPU else ["3", "4", "5"]
NAMES = [f"GPU {label.replace('/', ' entry ')} (" for label in LABELS]

three_stages = pytest.mark.xdist_group("stages")


def stage_flags(split):
    flags = ["--max-model-len", "320", "--strata-split", split]
    if HAS_GPU:
        caps = [f"0:{5 + stage}GiB" for stage in range(split.count(",") + 2)]
        flags += ["--strata-gpus", ",".join(caps), "--strata-gpu-order", "as-given", "--strata-helpers", "none"]
    return flags


def by_label(server, name, label="stage"):
    return {sample.labels[label]: sample.value for sample in scrape(server.url) if sample.name == name}


def layers_in_profile(folder):
    profiles = [read_profile(path, (4, NUM_EXPERTS)) for path in folder.glob("state/profiles/*.bin")]
    return {key // NUM_EXPERTS for keys in profiles for key in keys}


def shared_files(pid):
    """Those in /dev/shm that it maps: their sizes, by inode."""
    areas = [area.split() for area in Path(f"/proc/{pid}/maps").read_text().splitlines() if " /dev/shm/" in area]
    return {int(area[4]): int(area[0].split("-")[1], 16) - int(area[0].split("-")[0], 16) for area in areas}


def short_case(folder, num_tokens):
    """A prompt of two tokens, and transformers' reply from the draft's cycle. Its first draft will be right."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids, cycle, steps = torch.arange(128).view(-1, 2), torch.tensor(CYCLE), []
    with torch.no_grad():
        for _ in range(num_tokens):
            steps.append(model(ids).logits[:, -1].log_softmax(-1))
            ids = torch.cat([ids, cycle[steps[-1][:, cycle].argmax(-1, keepdim=True)]], dim=1)
    logprobs = torch.stack(steps, dim=1)
    values, places = logprobs[..., cycle].topk(2)
    is_drafted = places[:, 1, 0] == (places[:, 0, 0] + 1) % len(CYCLE)
    row = ((values[..., 0] - values[..., 1]).amin(1) * is_drafted).argmax()  # the clearest choices
    top = [[(token, step[token].item()) for token in step.topk(5).indices.tolist()] for step in logprobs[row]]
    return {"prompt": ids[row, :2].tolist(), "tokens": ids[row, 2:].tolist(), "logprobs": top}


def test_two_uneven_stages_with_drafts_match_transformers(tmp_path):
    """The cut leaves the n-gram table, and a draft that needs the embedding, on the second stage."""
    model, drafted = tiny_model("qwen4exp"), tiny_drafted("qwen4exp")
    flags = [*stage_flags("1"), "--strata-mtp", str(drafted.gguf), "--strata-draft-tokens", "3" if HAS_GPU else "1"]
    flags += [] if HAS_GPU else ["--worker-cls", "tests.support.quick_flash_next.QuickWorker"]

    with serving(model.gguf, tmp_path, *flags) as (server, endpoint):
        if HAS_GPU:
            worst = max(check_answers(endpoint, [case], len(case["tokens"])) for case in drafted.reference)
            worst = max(worst, check_answers(endpoint, drafted.reference, cache_salt="batch"))
            assert "Plan for bf16.gguf: layers 0-0 on GPU 0 entry 0, layers 1-3 on" in server.log.read_text()
        else:  # its kernels are interpreted, a token at a time
            worst = check_answers(endpoint, [short_case(model.folder, 4)], 4, allowed_token_ids=CYCLE)
        print(f"worst logprob difference {worst:.3f}")

        wait_until(lambda: metric(server.url, "strata_draft_tokens_total", outcome="accepted"))
        assert by_label(server, "strata_model_experts") == {"0": NUM_EXPERTS, "1": 4 * NUM_EXPERTS}
        wait_until(lambda: layers_in_profile(tmp_path) == set(range(4)))


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    """The first stage has only recurrent state and the last only KV."""
    folder, model = tmp_path_factory.mktemp("stages"), tiny_drafted("qwen35moe")
    flags = [*stage_flags("1,3"), *RESTLESS, "--worker-cls", "tests.support.faulty_stages.FaultyStage"]
    flags += ["--strata-draft-tokens", "3", "--max-num-seqs", "2", "--strata-cpu-threads", "2"]
    with serving(model.folder, folder, *flags, env={"FAULTS": str(folder)}) as (server, endpoint):

        def check(cases=model.reference[:1], num_tokens=8 if HAS_GPU else 2):
            return check_answers(endpoint, cases, num_tokens, cache_salt=uuid.uuid4().hex)

        yield SimpleNamespace(
            server=server, folder=folder, cases=model.reference, check=check, log=server.log.read_text
        )


@three_stages
def test_three_stages_match_transformers_as_the_window_changes(rig):
    """One reply crosses into a new block of recurrent state."""
    print(f"worst logprob difference {max(rig.check([case], num_tokens=8) for case in rig.cases[::3]):.3f}")

    for outcome in ("accepted", "rejected", "dropped"):
        wait_until(lambda: metric(rig.server.url, "strata_draft_tokens_total", outcome=outcome))  # noqa: B023
    experts = by_label(rig.server, "strata_model_experts", "gpu")
    assert experts == dict(zip(LABELS, [NUM_EXPERTS, 2 * NUM_EXPERTS, 2 * NUM_EXPERTS], strict=True))


@three_stages
def test_the_chunk_is_the_least_that_any_stage_can_afford(rig):
    (rig.folder / "headroom-0").write_text('{"chunk": 16, "num_bytes": 0}')
    rig.check(num_tokens=1)  # its step tells the scheduler
    with (rig.folder / "steps-2").open("x+") as steps:
        rig.check(rig.cases[1:2], num_tokens=1)
        (rig.folder / "headroom-0").unlink()
        assert steps.read().split() == ["16", "16", "8"]


@three_stages
@pytest.mark.parametrize(("fault", "stage"), [("prompt", 0), ("decode", 1), ("sampling", 2)])
def test_running_out_of_memory_on_any_stage_changes_no_answer(rig, fault, stage):
    expected = by_label(rig.server, "strata_out_of_memory_total")
    expected[str(stage)] += 1
    (rig.folder / f"{fault}-{stage}").write_text("1")

    rig.check(rig.cases[: 2 if fault == "decode" else 1])

    wait_until(lambda: by_label(rig.server, "strata_out_of_memory_total") == expected)
    assert NAMES[stage] in [line for line in rig.log().splitlines() if "ran out of memory" in line][-1]


@three_stages
def test_low_vram_on_the_last_card_is_reported_under_its_name(rig):
    wait_until(lambda: all(by_label(rig.server, "strata_cache_slots").values()))

    (rig.folder / "crowded-2").write_text(str(50 << 20))
    wait_until(lambda: metric(rig.server.url, "strata_cache_slots", gpu=LABELS[2]) == 0)
    slots = by_label(rig.server, "strata_cache_slots")
    (rig.folder / "crowded-2").unlink()

    assert slots["0"] > 0 < slots["1"]
    (warning,) = [line for line in rig.log().splitlines() if "under its reserve" in line]
    assert NAMES[2] in warning and "has 50 MiB free" in warning
    wait_until(lambda: metric(rig.server.url, "strata_cache_slots", gpu=LABELS[2]) > 0)


@three_stages
def test_a_stalled_stage_is_named_and_its_death_leaves_nothing_behind(rig):
    processes = psutil.Process(rig.server.process.pid).children(recursive=True)
    middle = int(re.search(r"Worker_PP1 pid=(\d+)", rig.log())[1])
    assert middle in [process.pid for process in processes]
    mapped = {inode: size for process in processes for inode, size in shared_files(process.pid).items()}
    assert mapped.keys().isdisjoint(entry.inode() for entry in os.scandir("/dev/shm"))  # so no kill can leave any
    assert 0 < sum(mapped.values()) < 16 << 20  # so Docker's 64 MiB are enough for eight

    start = len(rig.log())
    (rig.folder / "stall-1").touch()
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(rig.check)
        try:
            wait_until(lambda: re.search(f"made no progress.*{re.escape(NAMES[1])}", rig.log()[start:]))
        finally:
            os.kill(middle, signal.SIGKILL)
        with pytest.raises(EndpointError):
            answer.result()

    rig.server.process.wait(60)
    wait_until(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in processes))
    assert not re.search(f"made no progress.*{re.escape(NAMES[2])}", rig.log()[start:])  # it was only waiting
    assert re.search(r"process of stage 1 \(layers 1-2.* has ended", rig.log())
