"""Gets llama.cpp's answers to the cases."""

import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.accuracy.cases import CASES, Answers, phases
from benchmarks.harness.endpoint import Endpoint, Logprobs
from benchmarks.harness.server import launch

RECORDED_TOP = 20  # deep enough to hold another engine's top five
FLAGS = ("--ctx-size", "8192", "--parallel", "1", "--ctx-checkpoints", "0", "--cache-ram", "0")


def llama_version(program: Path) -> str:
    result = subprocess.run([program, "--version"], capture_output=True, text=True, check=True)
    return "; ".join((result.stdout + result.stderr).splitlines())


def ask_llama(program: Path, pack: Path, flags: Sequence[str], log: Path, cases: Iterable[str] = CASES) -> Answers:
    answers: Answers = {}
    with launch([str(program), "--model", str(pack), *FLAGS, *flags], log=log) as server:
        server.wait_until_healthy()
        with Endpoint(server.url) as endpoint:
            for case in cases:
                prefill, decode = [], []
                for request in CASES[case]:
                    # llama-server has no prompt logprobs. Ever longer prefixes give them, and its cache makes
                    # that cost no more than the whole prompt.
                    for position in request.probed:
                        prefill += _continue(endpoint, request.prompt[:position], 1)
                    decode += _continue(endpoint, request.prompt, request.steps)
                answers |= phases(case, prefill, decode)
    return answers


def _continue(endpoint: Endpoint, prompt: range, steps: int) -> list[Logprobs]:
    body = {"prompt": list(prompt), "n_predict": steps, "n_probs": RECORDED_TOP, "temperature": 0, "cache_prompt": True}
    reply = endpoint.call("/completion", body)["completion_probabilities"]
    return [{entry["id"]: entry["logprob"] for entry in step["top_logprobs"]} for step in reply]
