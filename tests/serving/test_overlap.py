"""Overlapped windows change no answer. On a GPU, the stages and their helpers are capped parts of device 0.

The draft goes round CYCLE. So a reply that is dictated decides which guesses hold, while its logprobs show whether each
token was computed from the right state.
"""

import itertools
import json
import random
import re
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.harness.endpoint import Endpoint
from benchmarks.harness.metrics import metric, wait_until
from benchmarks.overlap.record import record
from benchmarks.steps.report import ENV
from tests.support.conversations import SPARSE_BUDGET
from tests.support.nodes import nodes
from tests.support.serving import TOLERANCE, serving
from tests.support.tiny_drafts import CYCLE
from tests.support.tiny_models import tiny_drafted

HAS_GPU = torch.cuda.is_available()
FLAGS = ["--max-model-len", "320", "--max-num-seqs", "2", "--strata-draft-tokens", "7", "--enable-trace-replay"]
FLAGS += ["--scheduler-cls", "tests.support.draft_schedulers.ObedientScheduler", "--strata-cpu-threads", "2"]
PROMPT = [1, CYCLE[-1]]
SAMPLED = {"temperature": 1.0, "frequency_penalty": 2.0, "allowed_token_ids": CYCLE}  # which often goes round too


def cards(*caps, helpers="none"):
    gpus = ",".join(f"0:{cap}GiB" for cap in caps)
    return ["--strata-gpus", gpus, "--strata-gpu-order", "as-given", "--strata-helpers", helpers] * HAS_GPU


def worker(name):
    return "--worker-cls", f"tests.support.overlapping_stages.{name}"


HELPED = ["--strata-cache", "480KiB", "--strata-cpu-share", "0"]
HELPED += [] if HAS_GPU else ["--max-num-batched-tokens", "12"]  # vLLM's profiling run is interpreted
PAGED = [] if HAS_GPU else ["--strata-kv-resident", "16"]
RECORDED = ["--worker-extension-cls", "benchmarks.overlap.recorder.StageRecorder"]
SETUPS = {
    "two-stages": [*cards(5, 6), "--strata-split", "2", *worker("FaultyStage"), *RECORDED],
    "flash-next": [*cards(5, 6), "--strata-split", "3", *PAGED, *worker("PagingStage")],
    "helpers": [*cards(5, 5, 2, 2, helpers="2,3"), "--strata-split", "2", *HELPED, *worker("HelpedStage")],
    "three-stages": [*cards(5, 6, 7), "--strata-split", "1,3", *worker("FaultyStage")],
}


def sparse_layer_first(folder):
    """Flash-Next with its last two layers swapped, so that a first stage can have every kind of state."""
    shutil.copytree(tiny_drafted("qwen4exp").folder, folder)
    config, weights = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    config["layer_types"][2:] = config["layer_types"][:1:-1]
    config |= {} if HAS_GPU else {"indexer_budget": SPARSE_BUDGET}
    swapped = {
        re.sub(r"(?<=^model.layers.)[23]", lambda at: str(5 - int(at[0])), name): weights[name] for name in weights
    }
    (folder / "config.json").write_text(json.dumps(config))
    save_file(swapped, folder / "model.safetensors", {"format": "pt"})
    return folder


def reply_of(*runs):
    """Runs of so many tokens that the draft foresees. Each begins with one that it does not."""
    places = itertools.accumulate(step for run in runs for step in [2] + [1] * run)
    return [CYCLE[(place + 1) % len(CYCLE)] for place in places]


class Rig:
    def __init__(self, name, server, endpoint, model, folder):
        from transformers import AutoModelForCausalLM

        self.name, self.server, self.endpoint, self.folder = name, server, endpoint, folder
        self._reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    def count(self, name, **labels):
        return metric(self.server.url, f"strata_{name}", **labels)

    @contextmanager
    def overlapping(self, kept=1, discarded=1):
        """At least so many windows must be."""

        def counts():
            return torch.tensor(
                [self.count("overlapped_windows_total", outcome=each) for each in ("kept", "discarded")]
            )

        least = counts() + torch.tensor([kept, discarded])
        yield
        wait_until(lambda: (counts() >= least).all(), 10)

    def ask(self, drafts, salt=None, **asked):
        asked = {"drafts": drafts, "overlaps": 1, "repeats": 0} | asked
        return {"vllm_xargs": asked, "cache_salt": salt or uuid.uuid4().hex}

    def dictate(self, reply, drafts, prompt=PROMPT, **asked):
        body = self.ask(drafts, reply=reply, **asked)
        self.check(prompt, reply, self.endpoint.complete(prompt, len(reply), logprobs=20, **body))

    def check(self, prompt, reply, completion):
        with torch.no_grad():
            logits = self._reference(torch.tensor([[*prompt, *reply]])).logits[0, len(prompt) - 1 : -1]
        assert completion.tokens == reply
        pairs = zip(completion.logprobs, logits.log_softmax(-1), strict=True)
        errors = [
            max(abs(ours[each] - right[each].item()) for each in right.topk(3)[1].tolist()) for ours, right in pairs
        ]
        print(f"worst logprob difference {max(errors):.3f}")
        assert max(errors) < TOLERANCE, f"by token: {' '.join(f'{error:.2f}' for error in errors)}"


@pytest.fixture(scope="module")
def rig(request, tmp_path_factory):
    name, folder = request.param, tmp_path_factory.mktemp("overlap")
    model = sparse_layer_first(folder / "model") if name == "flash-next" else tiny_drafted("qwen35moe").folder
    with serving(model, folder, *FLAGS, *SETUPS[name], env={"FAULTS": str(folder)} | ENV) as (server, endpoint):
        yield Rig(name, server, endpoint, model, folder)


def up_to(last, is_quick=False):
    """The setups as far as this one. pytest keeps those at one place in their lists together, on one server."""
    names, setups = list(SETUPS), []
    for place, name in enumerate(names[: names.index(last) + 1]):
        marks = [pytest.mark.xdist_group(f"overlap-{name}"), *[pytest.mark.slow] * (place > 0 or not is_quick)]
        setups.append(pytest.param(name, marks=marks))
    return pytest.mark.parametrize("rig", setups, indirect=True, scope="module")


@up_to("three-stages", is_quick=True)
def test_guesses_that_hold_and_that_fail_leave_the_logprobs_of_transformers(rig):
    with rig.overlapping(kept=1, discarded=2):
        rig.dictate(reply_of(4, 0, 1, 4), drafts=1)


@up_to("flash-next")
@pytest.mark.parametrize("drafts", [2, 3])
def test_a_guess_may_fail_at_any_token_of_a_longer_window(rig, drafts):
    with rig.overlapping(kept=1, discarded=drafts + 1):
        rig.dictate(reply_of(*range(drafts + 1), 2 * drafts, 1, drafts + 3), drafts)


@up_to("three-stages")
def test_greedy_replies_match_transformers(rig):
    for case in tiny_drafted("qwen35moe").reference[: 3 if HAS_GPU else 1]:
        reply = rig.endpoint.complete(case["prompt"], len(case["tokens"]), logprobs=20, **rig.ask(1))
        rig.check(case["prompt"], reply.tokens, reply)
        assert rig.name == "flash-next" or reply.tokens == case["tokens"]  # which has no reference of its own


@up_to("flash-next")
def test_a_reply_crosses_into_a_new_block(rig):
    block_size = int(re.search(r"kv lcm block sizes (\d+)", rig.server.log.read_text())[1])
    prompt, salt = random.Random(0).choices(range(100), k=block_size - 12), uuid.uuid4().hex
    reply = reply_of(4, 1, 6, 0, 5, 1, 6)
    with rig.overlapping(kept=2):
        rig.dictate(reply, 1, prompt, salt=salt)
    rig.dictate(reply_of(1), 1, [*prompt, *reply[:14]], salt=salt)  # from the state that was saved at its end


@up_to("flash-next")
def test_copied_drafts_overlap_in_every_window(rig):
    passage = reply_of(2, 0, 4, 1, 0, 3, 2, 14)
    with rig.overlapping(kept=3):
        rig.dictate([*passage[20:], *reply_of(0, 0, 3)], 1, [*passage, 1, 1, *passage[:20]], repeats=1)
    wait_until(lambda: rig.count("draft_copied_tokens_total", outcome="accepted"))


@up_to("helpers")
def test_a_preempted_reply_goes_on_as_it_would_have(rig):
    before = metric(rig.server.url, "vllm:num_preemptions_total")
    with rig.overlapping(kept=2):
        rig.dictate(reply_of(4, 0, 0, 0, 1, 9), 1, preempt_at=7)
    wait_until(lambda: metric(rig.server.url, "vllm:num_preemptions_total") == before + 1)


@up_to("flash-next")
@pytest.mark.parametrize("ending", ["stop", "cancel"])
def test_the_next_turn_goes_on_from_a_reply_that_was_cut_short(rig, ending):
    reply, salt, hits = [*reply_of(4, 1, 2), 5, *reply_of(60)], uuid.uuid4().hex, rig.count("prompt_cache_hits_total")
    with rig.overlapping():
        if ending == "stop":
            stopped = rig.endpoint.complete(PROMPT, 40, stop_token_ids=[5], **rig.ask(1, salt, reply=reply))
            assert stopped.tokens == reply[:11]
        else:
            with closing(rig.endpoint.chunks(PROMPT, len(reply), **rig.ask(1, salt, reply=reply))) as chunks:
                assert len(list(itertools.islice(chunks, 5))) == 5
    wait_until(lambda: not metric(rig.server.url, "vllm:num_requests_running"))

    rig.dictate(reply_of(2), 1, [*PROMPT, *reply[: 13 if ending == "stop" else 40]], salt=salt)

    wait_until(lambda: ending == "cancel" or rig.count("prompt_cache_hits_total") > hits)


@up_to("two-stages")
def test_a_second_request_may_come_and_go(rig):
    with ThreadPoolExecutor() as pool:
        with rig.overlapping(kept=1, discarded=0):
            long = pool.submit(rig.dictate, reply_of(*[4, 1] * (20 if HAS_GPU else 6)), 1)
        rig.dictate(reply_of(3), 1)
        long.result()


@up_to("two-stages")
def test_a_grammar_is_followed(rig):
    reply = reply_of(4, 0, 1, 4)
    choice = {"choice": [rig.endpoint.call("/detokenize", {"tokens": reply})["prompt"]]}
    with rig.overlapping():
        forced = rig.endpoint.complete(
            PROMPT, len(reply), allowed_token_ids=CYCLE, structured_outputs=choice, **rig.ask(1)
        )
    assert forced.tokens == reply


@up_to("two-stages")
@pytest.mark.parametrize(("fault", "stage"), [("decode", 0), ("decode", 1), ("sampling", 1)])
def test_running_out_of_memory_beside_a_guess_changes_no_answer(rig, fault, stage):
    """The second step of decoding is the first that is run on a guess."""
    expected = rig.count("out_of_memory_total", stage=str(stage)) + 1
    (rig.folder / f"spare-{fault}-{stage}").write_text("1")
    (rig.folder / f"{fault}-{stage}").write_text("1")

    rig.dictate(reply_of(4, 1), 1)

    wait_until(lambda: rig.count("out_of_memory_total", stage=str(stage)) == expected)


@up_to("two-stages")
def test_a_seed_gives_the_tokens_of_a_single_stage(rig, tmp_path):
    """On a card, rounding differs with the window, and may now and then tip a draw."""

    def sample(endpoint, asked):
        return [endpoint.complete(PROMPT, 12, seed=seed, **SAMPLED, **asked()).tokens for seed in range(5)]

    with rig.overlapping(kept=2, discarded=2):
        overlapped = sample(rig.endpoint, lambda: rig.ask(1))
    flags = ["--max-model-len", "320", "--strata-mtp", "off", *cards(5)]
    with serving(tiny_drafted("qwen35moe").folder, tmp_path, *flags) as (_, single):
        alone = sample(single, dict)

    assert sum(ours != theirs for ours, theirs in zip(overlapped, alone, strict=True)) <= HAS_GPU
    assert len(set(map(tuple, alone))) > 2


@up_to("helpers")
def test_the_same_stages_serve_without_the_overlap_and_for_two_requests(rig):
    rig.dictate(reply_of(1, 2), 1, overlaps=0)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda runs: rig.dictate(reply_of(*runs), 1), [(1, 1), (0, 2)]))

    for helper in (["0/2", "0/3"] if HAS_GPU else ["4"]) if rig.name == "helpers" else ():
        wait_until(lambda: rig.count("routed_experts_total", gpu=helper))  # noqa: B023


@up_to("two-stages")
def test_the_benchmark_times_each_stage_with_every_number_of_drafts(rig):
    """Last, since the stages stay as the recorder leaves them."""
    times, _ = record(rig.endpoint, [PROMPT] * 10, 4, "a tiny model")

    assert all(len(each.first) == len(each.last) > 0 and min(*each.first, *each.last) > 0 for each in times.windows)
    assert min(times.preparing, times.draft_pass, times.state_copy) > 0


@pytest.mark.slow
def test_windows_overlap_across_two_nodes(tmp_path):
    model = tiny_drafted("qwen35moe").folder
    command = [model, *FLAGS, *cards(5), "--strata-split", "2"]

    with nodes(tmp_path, command, command) as (first, _), Endpoint(first.url) as endpoint:
        first.wait_until_healthy()
        rig = Rig("two-nodes", first, endpoint, model, tmp_path)
        with rig.overlapping(kept=2, discarded=4):
            rig.dictate(reply_of(4, 0, 1, 4), drafts=1)
            rig.dictate(reply_of(0, 1, 2, 4, 1, 5), drafts=2)
