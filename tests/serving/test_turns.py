"""Continued turns against cold ones, which another salt gives. A turn adds two tokens, so it rests on what was kept."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from benchmarks.harness.metrics import metric, wait_until
from benchmarks.speed.turns import FLAGS as THINKING_TEMPLATE
from tests.support.conversations import HAS_GPU, SPARSE_LENGTH, sparse_model
from tests.support.serving import TOLERANCE, serving
from tests.support.tiny_models import tiny_drafted, tiny_model

DRAFTS, ADDED = ("--strata-draft-tokens", "3"), [7, 8]
FAULTY = ("--worker-cls", "tests.support.faulty_stages.FaultyStage")
QUICK = () if HAS_GPU else ("--worker-cls", "tests.support.quick_flash_next.QuickWorker")

pytestmark, slow = pytest.mark.xdist_group("turns"), pytest.mark.slow


@contextmanager
def agent(model, folder, *flags, num_stages=1):
    flags = [
        "--max-model-len",
        "1400",
        "--max-num-seqs",
        "2",
        "--strata-ram-cache",
        "256MiB",
        *THINKING_TEMPLATE,
        *flags,
    ]
    flags += ["--strata-split", "2"] * (num_stages > 1)
    if HAS_GPU:
        flags += ["--strata-gpus", ",".join(["0:6GiB"] * num_stages), "--strata-helpers", "none"]
    with serving(model.folder, folder, *flags, env={"FAULTS": str(folder)}) as (server, endpoint):
        yield SimpleNamespace(server=server, endpoint=endpoint, folder=folder, cases=model.reference)


def reply_to(rig, prompt, max_tokens, **extra):
    """The conversation so far, under a salt of its own."""
    salt = uuid.uuid4().hex
    return [*prompt, *rig.endpoint.complete(prompt, max_tokens, cache_salt=salt, **extra).tokens], salt


def cached_by(rig, route, salt, **body):
    """After checking its logprobs against a cold run's."""

    def ask(salt):
        fixed = {"model": rig.endpoint.model, "max_tokens": 1, "temperature": 0, "return_tokens_as_token_ids": True}
        answer = rig.endpoint.call(f"/v1/{route}", fixed | body | {"cache_salt": salt})
        logprobs = answer["choices"][0]["logprobs"]
        if "content" in logprobs:
            return answer["usage"], {each["token"]: each["logprob"] for each in logprobs["content"][0]["top_logprobs"]}
        return answer["usage"], logprobs["top_logprobs"][0]

    (usage, top), (cold_usage, cold) = ask(salt), ask(uuid.uuid4().hex)
    worst = max(abs(top.get(token, -99) - cold[token]) for token in sorted(cold, key=cold.get)[-5:])
    print(f"worst logprob difference {worst:.3f}")
    assert worst < TOLERANCE and not cold_usage["prompt_tokens_details"]["cached_tokens"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def continues_from(rig, history, salt):
    return cached_by(rig, "completions", salt, prompt=history + ADDED, logprobs=20)


def hits(rig, tier):
    return metric(rig.server.url, "strata_prompt_cache_hits_total", tier=tier)


def check_endings(rig, case, lengths):
    """The case's drafts are right in runs, so replies end at every place in a window."""
    prompt = case["prompt"]
    for length in lengths:
        history, salt = reply_to(rig, prompt, length)
        assert continues_from(rig, history, salt) == len(history) - 1
        history, salt = reply_to(rig, prompt, 20, stop_token_ids=history[-1:])
        assert len(history) <= len(prompt) + length and continues_from(rig, history, salt) >= len(history) - 1


def check_parking(rig, prompt):
    history, salt = reply_to(rig, prompt, 4)
    before = hits(rig, "ram")
    for token in range(3):
        reply_to(rig, [token] * len(prompt), 2)

    assert continues_from(rig, history, salt) == len(history) - 1
    wait_until(lambda: hits(rig, "ram") == before + 1)


@pytest.fixture(scope="class")
def rig(tmp_path_factory):
    with agent(tiny_drafted("qwen35moe"), tmp_path_factory.mktemp("turns"), *DRAFTS, *FAULTY) as rig:
        yield rig


class TestDeltaNetWithDrafts:
    def test_a_turn_continues_from_the_last_token_of_the_reply(self, rig):
        check_endings(rig, rig.cases[0], range(2, 7))

        wait_until(lambda: metric(rig.server.url, "strata_draft_tokens_total", position="2", outcome="accepted"))

    def test_a_turn_returns_from_ram_after_a_reply_that_crossed_into_another_block(self, rig):
        check_parking(rig, [*rig.cases[-1]["prompt"], *rig.cases[-1]["tokens"][:4]])

        assert metric(rig.server.url, "strata_ram_cache_bytes", part="used")

    def test_a_chat_continues_from_where_its_reply_began_and_another_from_the_system_prompt(self, rig):
        def chat(*contents):
            roles = ["system", "user", "assistant", "user"]
            messages = [{"role": role, "content": text} for role, text in zip(roles, contents, strict=False)]
            return cached_by(rig, "chat/completions", "chat", messages=messages, logprobs=True, top_logprobs=20)

        system = "0123456789" * 27
        opening = f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n"

        assert chat(system, "a") == 0
        assert chat(system, "a", "b", "c") == len(
            rig.endpoint.tokenize(f"{opening}a<|im_end|>\n<|im_start|>assistant\n")
        )
        assert chat(system, "d") == len(rig.endpoint.tokenize(opening))

    def test_a_cancelled_or_edited_reply_continues_from_its_prompt(self, rig):
        prompt, chunks = (
            rig.cases[1]["prompt"],
            rig.endpoint.chunks(rig.cases[1]["prompt"], 500, cache_salt="cancelled"),
        )
        next(chunks)
        chunks.close()

        assert continues_from(rig, prompt, "cancelled") == len(prompt)

    def test_a_step_that_runs_out_of_memory_costs_no_parked_conversation(self, rig):
        history, salt = reply_to(rig, rig.cases[1]["prompt"], 4)
        reply_to(rig, [1] * 5, 1)
        (rig.folder / "sampling-0").write_text("1")
        with ThreadPoolExecutor() as pool:
            others = list(pool.map(lambda case: reply_to(rig, case["prompt"], 4), rig.cases[:2]))

        assert not (rig.folder / "sampling-0").exists()
        for each, own_salt in [(history, salt), *others]:
            assert continues_from(rig, each, own_salt) == len(each) - 1


@slow
def test_two_stages_with_drafts(tmp_path):
    with agent(tiny_drafted("qwen35moe"), tmp_path, *DRAFTS, *FAULTY, num_stages=2) as rig:
        check_endings(rig, rig.cases[0], range(2, 7))
        check_parking(rig, rig.cases[1]["prompt"])


@slow
def test_flash_next_keeps_its_open_group_and_its_n_gram_state(tmp_path):
    """The open group matters only once attention leaves tokens out."""
    model = SimpleNamespace(folder=sparse_model(tmp_path / "model"), reference=tiny_drafted("qwen4exp").reference)
    with agent(model, tmp_path, *DRAFTS, *QUICK, "--max-model-len", str(SPARSE_LENGTH + 100)) as rig:
        check_endings(rig, rig.cases[0], [3, 4])
        check_parking(rig, [token * 7 % 300 for token in range(SPARSE_LENGTH if HAS_GPU else 40)])


@slow
def test_a_model_with_attention_alone(tmp_path):
    with agent(tiny_model("qwen3moe"), tmp_path, "--block-size", "16") as rig:
        check_endings(rig, rig.cases[0], [3])
        check_parking(rig, list(range(50)))
