"""What the logprob check asks, and how it asks vLLM.

A pack walks, so every engine sees the same tokens at every position, whether they are prompt or reply.
"""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from benchmarks.harness.endpoint import Endpoint, Logprobs
from benchmarks.pack.spec import PackSpec

TOP = 5
CONTROL_LAYER = 2
Answers = dict[str, list[Logprobs]]  # by phase, the likeliest tokens at each position


def small_pack(kind: str, control: bool = False) -> PackSpec:
    zeroed = CONTROL_LAYER if control else None
    return PackSpec(kind, layers=4, experts=128, vocab=32768, mtp="none", zero_experts=zeroed)


@dataclass(frozen=True)
class Request:
    """A run of ids, and how many of its positions are compared.

    Prefill's experts reach later steps only through attention, too faintly to be seen there. So `probes`
    positions spread over the prompt are compared too, from its prompt logprobs.
    """

    start: int
    length: int
    steps: int
    probes: int = 0

    @property
    def prompt(self) -> range:
        return range(self.start, self.start + self.length)

    @property
    def probed(self) -> list[int]:
        """Positions of the prompt tokens whose predictions are compared."""
        return [(self.length - 1) * (probe + 1) // self.probes for probe in range(self.probes)]


# The requests of a case are sent at once. The batch's end one by one, which takes decode through its batch sizes.
CASES = {
    "short": [Request(200, 40, steps=64, probes=32)],
    "batch": [Request(1000 + 700 * i, 9 + 5 * i, steps=10 + 2 * i) for i in range(8)],
    "medium": [Request(7000, 300, steps=32, probes=32)],
    "long": [Request(9000, 4500, steps=32, probes=48)],  # past the 2,048 tokens that sparse attention keeps
}


def phases(case: str, prefill: list[Logprobs], decode: list[Logprobs]) -> Answers:
    return {f"{case} {name}": steps for name, steps in (("prefill", prefill), ("decode", decode)) if steps}


def ask_vllm(endpoint: Endpoint, cases: Iterable[str]) -> Answers:
    def ask(request: Request) -> tuple[list[Logprobs], list[Logprobs]]:
        probing = TOP if request.probes else None
        reply = endpoint.complete(request.prompt, request.steps, logprobs=TOP, prompt_logprobs=probing)
        return [reply.prompt_logprobs[position] for position in request.probed], reply.logprobs

    answers: Answers = {}
    for case in cases:
        with ThreadPoolExecutor(len(CASES[case])) as pool:
            replies = list(pool.map(ask, CASES[case]))
        prefill = [step for probes, _ in replies for step in probes]
        answers |= phases(case, prefill, [step for _, steps in replies for step in steps])
    return answers
