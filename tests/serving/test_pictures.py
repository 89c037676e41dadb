"""Pictures through the chat routes, against transformers. With no GPU, the card is a simulated one."""

import shutil
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import httpx
import pytest

from benchmarks.harness.metrics import metric, wait_until
from tests.gguf.editing import editable
from tests.support.conversations import HAS_GPU, forget_in_memory
from tests.support.serving import TOLERANCE, check_answers, serving
from tests.support.tiny_models import tiny_drafted
from tests.support.tiny_pictures import (
    MARKS,
    MOST_TOKENS,
    NUM_STEPS,
    QUESTIONS,
    as_file,
    as_url,
    claiming,
    picture,
    seeing_model,
)

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
DRAFTS, FAULTY = ("--strata-draft-tokens", "2"), ("--worker-cls", "tests.support.faulty_stages.FaultyStage")
# The interpreter would take so long over a whole prompt that its step counted as stalled.
PAGING = (
    () if HAS_GPU else ("--worker-cls", "tests.support.paging_card.ColdPagingWorker", "--max-num-batched-tokens", "24")
)
FILE = as_file(picture(*QUESTIONS["one"][1]))

pytestmark, slow = pytest.mark.xdist_group("pictures"), pytest.mark.slow


@contextmanager
def seeing(architecture, form, folder, *flags, num_stages=1, path=None):
    model = seeing_model(architecture)
    flags = ["--max-model-len", "700", "--max-num-seqs", "3", "--strata-picture-tokens", str(MOST_TOKENS), *flags]
    flags += ["--strata-split", "2"] * (num_stages > 1)
    if HAS_GPU:
        flags += ["--strata-gpus", ",".join(["0:6GiB"] * num_stages), "--strata-helpers", "none"]
    env = {"FAULTS": str(folder), "VLLM_SERVER_DEV_MODE": "1"}
    with serving(path or getattr(model, form), folder, *flags, env=env) as (server, endpoint):
        yield SimpleNamespace(server=server, endpoint=endpoint, folder=folder, cases=model.reference)


@pytest.fixture
def site():
    """Serves one picture, and a redirect to it. It lists the paths that were asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(302 if self.path == "/moved" else 200)
            self.send_header("Location", "/picture")
            self.end_headers()
            self.wfile.write(b"" if self.path == "/moved" else FILE)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}", asked=asked)
        server.shutdown()


def post(rig, route, **body):
    return httpx.post(rig.server.url + route, json={"model": "any", **body}, trust_env=False, timeout=900)


def part_for(route, part):
    """A text, a picture's seed and size, a picture's file, or a list that holds its URL."""
    if isinstance(part, str):
        return {"type": "input_text" if route == RESPONSES else "text", "text": part}
    url = part[0] if isinstance(part, list) else as_url(part if isinstance(part, bytes) else as_file(picture(*part)))
    return {
        CHAT: {"type": "image_url", "image_url": {"url": url}, "uuid": "the same for every picture"},
        MESSAGES: {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": url[22:]}},
        RESPONSES: {"type": "input_image", "image_url": url},
    }[route]


def question(parts, route=CHAT):
    return {"role": "user", "content": [part_for(route, part) for part in parts]}


def chat(rig, messages, salt=None, max_tokens=1):
    """Its prompt, how much of that was cached, and each step's logprobs by token, the chosen one first."""
    reply = post(
        rig, CHAT, messages=messages, cache_salt=salt or uuid.uuid4().hex, max_tokens=max_tokens, temperature=0,
        logprobs=True, top_logprobs=20, return_tokens_as_token_ids=True, return_token_ids=True, ignore_eos=True,
    )  # fmt: skip
    assert reply.status_code == 200, reply.text
    answer = reply.json()
    steps = [
        {int(each["token"].partition(":")[2]): each["logprob"] for each in (step, *step["top_logprobs"])}
        for step in answer["choices"][0]["logprobs"]["content"]
    ]
    return answer["prompt_token_ids"], answer["usage"]["prompt_tokens_details"]["cached_tokens"], steps


def check(rig, name, salt=None, max_tokens=NUM_STEPS, parts=None):
    """Up to where a near tie is broken the other way. Returns the tokens that were cached."""
    case, worst = rig.cases[name], 0
    prompt, cached, steps = chat(rig, [question(parts or QUESTIONS[name])], salt, max_tokens)
    for ours, top in zip(steps, case["logprobs"], strict=False):
        worst = max(worst, *(abs(ours.get(token, -99) - expected) for token, expected in top))
        if next(iter(ours)) != top[0][0]:
            break
    print(f"{name}: worst logprob difference {worst:.3f}")
    assert prompt == case["prompt"] and worst < TOLERANCE
    return cached


def check_together(rig):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda name: check(rig, name), QUESTIONS))


def refusal(rig, *parts, route=CHAT):
    reply = post(rig, route, messages=[question(parts, route)], max_tokens=1)
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]["message"]


@pytest.fixture(scope="class")
def rig(tmp_path_factory):
    flags = "--max-num-batched-tokens", "150", "--limit-mm-per-prompt.image", "20", "--strata-ram-cache", "64MiB"
    with seeing("qwen35moe", "gguf", tmp_path_factory.mktemp("pictures"), *flags, *DRAFTS, *FAULTY) as rig:
        yield rig


class TestGgufWithDrafts:
    def test_pictures_match_transformers_in_chunks_that_they_share_and_that_cut_them(self, rig):
        check_together(rig)

    @slow
    def test_text_still_does(self, rig):
        check_answers(rig.endpoint, tiny_drafted("qwen35moe").reference[:1])

    def test_a_conversation_goes_on_only_from_its_own_picture(self, rig):
        def continued(name, salt):
            more = [{"role": "assistant", "content": "a"}, {"role": "user", "content": "b"}]
            return chat(rig, [question(QUESTIONS[name]), *more], salt)[1:]

        assert rig.cases["one"]["prompt"] == rig.cases["another"]["prompt"]
        assert check(rig, "one", "kept", 1) == 0 == check(rig, "another", "kept", 1)
        (cached, (warm,)), (_, (cold,)) = continued("one", "kept"), continued("one", None)

        assert cached == len(rig.cases["one"]["prompt"])
        assert max(abs(warm[token] - cold[token]) for token in list(cold)[:5]) < TOLERANCE

    def test_a_step_that_runs_out_of_memory_is_computed_again_with_its_picture(self, rig):
        (rig.folder / "prompt-0").write_text("1")

        check(rig, "one", max_tokens=1)
        assert not (rig.folder / "prompt-0").exists()

    def test_every_route_gives_a_question_the_same_prompt(self, rig):
        parts, length = QUESTIONS["one"], len(rig.cases["one"]["prompt"])
        messages = post(rig, f"{MESSAGES}/count_tokens", messages=[question(parts, MESSAGES)])
        responses = post(rig, RESPONSES, input=[question(parts, RESPONSES)], max_output_tokens=1)

        assert messages.json()["input_tokens"] == responses.json()["usage"]["input_tokens"] == length

    def test_every_route_takes_a_tools_picture(self, rig):
        def bodies(*parts):
            def result(route):
                return question(parts, route)["content"]

            asked, call = {"role": "user", "content": "?"}, {"name": "see", "arguments": "{}"}
            shown = {"content": result(MESSAGES)}
            return {
                CHAT: dict(max_tokens=1, messages=[
                    asked, {"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": call}]},
                    {"role": "tool", "tool_call_id": "a", "content": result(CHAT)},
                ]),
                MESSAGES: dict(max_tokens=1, messages=[
                    asked, {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "input": {}, **call}]},
                    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", **shown}]},
                ]),
                RESPONSES: dict(max_output_tokens=1, input=[
                    asked, {"type": "function_call", "call_id": "a", **call},
                    {"type": "function_call_output", "call_id": "a", "output": result(RESPONSES)},
                ]),
            }  # fmt: skip

        def length(route, body):
            reply = post(rig, route, **body)
            assert reply.status_code == 200, reply.text
            usage = reply.json()["usage"]
            cached = (usage.get(f"cache_{kind}_input_tokens") or 0 for kind in ("read", "creation"))
            return usage.get("prompt_tokens") or usage["input_tokens"] + sum(cached)

        added = sum(token > 380 for token in rig.cases["one"]["prompt"])  # the picture and its marks
        for (route, plain), shown in zip(bodies("here").items(), bodies("here", FILE).values(), strict=True):
            assert 0 <= length(route, shown) - length(route, plain) - added <= 2, route

    def test_no_url_is_fetched_and_no_file_opened(self, rig, site):
        (rig.folder / "a.png").write_bytes(FILE)

        assert "--allowed-media-domains" in refusal(rig, [f"{site.url}/picture"]) and not site.asked
        assert "--allowed-local-media-path" in refusal(rig, [(rig.folder / "a.png").as_uri()])

    def test_features_that_a_client_made_never_reach_the_worker(self, rig):
        features = {"mm_hashes": {"image": ["a"]}, "mm_placeholders": {"image": [{"offset": 1, "length": 2}]}}
        reply = post(rig, "/inference/v1/generate", token_ids=[1] * 5, sampling_params={}, features=features)

        assert reply.status_code == 400 and "no processed media" in reply.text

    def test_what_is_past_a_limit_is_refused(self, rig):
        video = {"role": "user", "content": [{"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AA=="}}]}

        assert "At most 20" in refusal(rig, *[FILE] * 21)
        assert "the limit is 67,108,864" in refusal(rig, claiming(9000, 9000), route=MESSAGES)
        assert "pixels in all" in refusal(rig, *[claiming(8000, 8000)] * 17)
        assert "limit of 32" in refusal(rig, bytes(33 << 20))
        assert "prompt is too long: 7" in refusal(rig, *[claiming(800, 800)] * 3, route=MESSAGES)
        assert "damaged" in refusal(rig, FILE[:-100])
        assert "not valid base64" in refusal(rig, ["data:image/png;base64,?"])
        assert "2 places" in refusal(rig, "".join(MARKS), FILE)
        assert "no video" in post(rig, CHAT, messages=[video]).json()["error"]["message"]

    @slow
    def test_a_parked_conversation_returns_from_ram_only_for_its_own_picture(self, rig):
        def hits():
            return metric(rig.server.url, "strata_prompt_cache_hits_total", tier="ram")

        other, before = [(6, 20, 30), *QUESTIONS["two"][1:]], hits()
        check(rig, "two", "parked", 1)
        for token in range(3):
            rig.endpoint.complete([token] * 330, 2)

        assert chat(rig, [question(other)], "parked")[1] == 0 < check(rig, "two", "parked")
        wait_until(lambda: hits() == before + 1)


@slow
def test_safetensors_on_two_stages_with_files_and_urls_allowed(tmp_path, site):
    (tmp_path / "allowed").mkdir()
    for path in ("allowed/a.png", "b.png"):
        (tmp_path / path).write_bytes(FILE)
    flags = "--allowed-local-media-path", str(tmp_path / "allowed"), "--allowed-media-domains", "127.0.0.1"
    with seeing("qwen35moe", "folder", tmp_path, *flags, *DRAFTS, num_stages=2) as rig:
        check_together(rig)
        for url in (f"{site.url}/picture", (tmp_path / "allowed/a.png").as_uri()):
            check(rig, "one", max_tokens=1, parts=["What is", [url], "this?"])

        assert "subpath" in refusal(rig, [f"file://{tmp_path}/allowed/../b.png"])
        assert "cannot be read" in refusal(rig, [f"file://{tmp_path}/allowed/none.png"])
        assert "allowed domains" in refusal(rig, [f"{site.url.replace('127.0.0.1', 'localhost')}/picture"])
        assert post(rig, CHAT, messages=[question([[f"{site.url}/moved"]])]).is_client_error
        assert site.asked == ["/picture", "/moved"]


@slow
def test_a_saved_conversation_is_restored_only_for_its_own_picture_and_tower(tmp_path):
    model, other = seeing_model("qwen35moe"), [(6, 20, 30), *QUESTIONS["two"][1:]]
    path, flags = shutil.copy(model.gguf, tmp_path), ("--strata-disk-cache", "1GiB", "--strata-mtp", "off")
    shutil.copy(model.mmproj, tmp_path)
    with seeing("qwen35moe", None, tmp_path, *flags, path=path) as rig:
        check(rig, "two", "saved", 1)
        forget_in_memory(rig.endpoint)

        assert chat(rig, [question(other)], "saved")[1] == 0 < check(rig, "two", "saved")
        wait_until(lambda: metric(rig.server.url, "strata_disk_cache_restored_tokens_total"))
        rig.endpoint.complete([7] * 330, 1)
        forget_in_memory(rig.endpoint)

    editable(None, model.mmproj).add("mm.0.bias", 256).write(tmp_path / model.mmproj.name)
    with seeing("qwen35moe", None, tmp_path, *flags, path=path) as rig:
        assert chat(rig, [question(QUESTIONS["two"])], "saved")[1] == 0
        assert rig.endpoint.stream([7] * 330, 1).cached_tokens > 0


@slow
@pytest.mark.parametrize(
    ("form", "flags"),
    [("gguf", (*DRAFTS, "--strata-kv-resident", "16", *PAGING)), ("folder", PAGING)],
    ids=["gguf", "folder"],
)
def test_flash_next_with_its_table(form, flags, tmp_path):
    """From GGUF, it has drafts and paged KV too."""
    with seeing("qwen4exp", form, tmp_path, *flags) as rig:
        check(rig, "one")
        if HAS_GPU:  # the interpreter takes its kernels a token at a time
            check_together(rig)
            check_answers(rig.endpoint, tiny_drafted("qwen4exp").reference)


@slow
def test_language_model_only_refuses_a_picture_and_names_the_fix(tmp_path):
    with seeing("qwen35moe", "folder", tmp_path, "--language-model-only") as rig:
        assert "--language-model-only" in refusal(rig, FILE)
