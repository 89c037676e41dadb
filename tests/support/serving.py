"""Real servers for tests, and what to compare their answers with."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from benchmarks.harness.endpoint import Endpoint
from benchmarks.harness.server import serve

# Transformers in bfloat16 is up to 0.09 from its float32 self on the tiny models. One wrong layer of experts moves 2.
TOLERANCE = 0.2


@contextmanager
def serving(model, folder, *flags, env=None):
    """Yields the server and a client. Workers can import `tests.support`."""
    flags = ("--strata-state-dir", str(folder / "state"), *flags)
    with (
        serve(model, *flags, log=folder / "server.log", env=env) as server,
        Endpoint(server.url) as endpoint,
    ):
        yield server, endpoint


def worst_difference(completion, case):
    """From transformers' top five, after checking that the tokens are the same."""
    assert completion.tokens == case["tokens"][: len(completion.tokens)]
    steps = zip(completion.logprobs, case["logprobs"], strict=False)
    return max(abs(ours[token] - expected) for ours, top in steps for token, expected in top)


def answer_together(endpoint, cases, num_tokens=8, **extra):
    with ThreadPoolExecutor(len(cases)) as pool:
        return list(pool.map(lambda case: endpoint.complete(case["prompt"], num_tokens, logprobs=20, **extra), cases))


def check_answers(endpoint, cases, num_tokens=8, **extra):
    worst = max(map(worst_difference, answer_together(endpoint, cases, num_tokens, **extra), cases))
    assert worst < TOLERANCE
    return worst
