"""Send a running server many mixed requests and check each reply, then compare it with its plan.

The server has a synthetic pack, on any number of cards. For the comparison, first save the output of
`strata plan PACK --json` with the server's flags.
"""

import argparse
import json
import random
import statistics
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from prometheus_client.samples import Sample

from benchmarks.harness.endpoint import Endpoint, EndpointError
from benchmarks.harness.metrics import metric, scrape
from benchmarks.harness.workload import FIRST_WORD, find_misstep, fresh_prompts
from benchmarks.pack.spec import PackSpec
from strata_placement.sizes import MIB

AT_ONCE, ROUND = (1, 2, 8), 20  # each round of requests takes the next of these
LONGEST_PROMPT, LONGEST_REPLY, REPEATS = 12_000, 48, 3
LEDGER_TOLERANCE, SPEED_TOLERANCE = 0.03, 0.2
FAULTS = ("strata_out_of_memory_total", "strata_stalls_total")


class Comparison(NamedTuple):
    name: str
    predicted: float
    measured: float
    scale: float  # that the error is a share of
    tolerance: float

    @property
    def error(self) -> float:
        return (self.predicted - self.measured) / self.scale

    @property
    def holds(self) -> bool:
        return abs(self.error) <= self.tolerance


def send_mixed(
    endpoint: Endpoint, count: int, vocab: int, longest_prompt: int, longest_reply: int = LONGEST_REPLY, seed: int = 0
) -> list[str]:
    """Returns what went wrong. Prompts' lengths are even on a logarithmic scale, so most are short."""
    rng, salt = random.Random(seed), uuid.uuid4().hex

    def draw() -> tuple[range, int]:
        size, reply = round(longest_prompt ** rng.random()), rng.randint(1, longest_reply)
        first = rng.randrange(FIRST_WORD, vocab // 2 - size - reply)
        return range(first, first + size), reply

    def send(request: tuple[range, int]) -> str | None:
        prompt, length = request
        return find_misstep(prompt, endpoint.complete(prompt, length, cache_salt=salt).tokens, length)

    requests, missteps = [draw() for _ in range(count)], []
    for number, start in enumerate(range(0, count, ROUND)):
        with ThreadPoolExecutor(AT_ONCE[number % len(AT_ONCE)]) as pool:
            missteps += list(filter(None, pool.map(send, requests[start : start + ROUND])))
    return missteps


def count_faults(url: str) -> float:
    return sum(sample.value for sample in scrape(url) if sample.name in FAULTS)


def compare_ledgers(plan: dict[str, Any], samples: list[Sample]) -> list[Comparison]:
    """The plan has the context full and the server is idle, so KV and slots, which trade pages, count as one."""
    measured: dict[tuple[str, str], float] = {}
    for sample in samples:
        if sample.name == "strata_vram_ledger_bytes":
            measured.setdefault((sample.labels.get("stage", "0"), sample.labels["item"]), sample.value / MIB)
    if len({stage for stage, _ in measured}) != len(plan["stages"]):
        raise ValueError(f"the server does not have the plan's {len(plan['stages'])} stages; give both the same flags")
    return [
        Comparison(
            f"Stage {index}, {' + '.join(items)}, MiB",
            sum(stage["ledger_mib"][item] for item in items),
            sum(measured[str(index), item] for item in items),
            stage["budget_mib"],
            LEDGER_TOLERANCE,
        )
        for index, stage in enumerate(plan["stages"])
        for items in (["dense"], ["runtime"], ["conversations", "slots"])
    ]


def compare_speeds(plan: dict[str, Any], endpoint: Endpoint, vocab: int) -> list[Comparison]:
    """On the plan's own workload."""
    prompt, reply, at_once = (plan["workload"][key] for key in ("prompt_tokens", "reply_tokens", "num_requests"))
    prompts, decode, prefill = fresh_prompts([(prompt, reply)] * (REPEATS * at_once), vocab), [], []
    for start in range(0, len(prompts), at_once):
        replies = endpoint.stream_together(prompts[start : start + at_once], reply, cache_salt=uuid.uuid4().hex)
        decode.append(sum(each.decode_rate for each in replies))
        prefill.append(at_once * prompt / max(each.first_token_seconds for each in replies))
    measured = {"decode": statistics.median(decode), "prefill": statistics.median(prefill)}
    return [
        Comparison(f"{name.title()}, tok/s", plan["predicted"][f"{name}_tps"], rate, rate, SPEED_TOLERANCE)
        for name, rate in measured.items()
    ]


def run(endpoint: Endpoint, args: argparse.Namespace) -> bool:
    plan = json.loads(args.plan.read_text()) if args.plan else None
    before, preempted = count_faults(endpoint.url), metric(endpoint.url, "vllm:num_preemptions_total")
    missteps = send_mixed(endpoint, args.requests, args.vocab, args.longest_prompt, args.longest_reply)
    faults = count_faults(endpoint.url) - before
    preempted = metric(endpoint.url, "vllm:num_preemptions_total") - preempted
    print(
        f"{args.requests} requests: {len(missteps)} wrong, {faults:g} stalls or lacks of VRAM, {preempted:g} preempted."
    )
    for misstep in missteps:
        print(f"  {misstep}")
    rows = []
    if plan:
        rows = compare_speeds(plan, endpoint, args.vocab) + compare_ledgers(plan, scrape(endpoint.url))
        print(f"\n{'':40}{'predicted':>10}{'measured':>10}{'error':>8}{'target':>8}")
    for row in rows:
        figures = f"{row.predicted:10,.0f}{row.measured:10,.0f}{row.error:+8.1%}{row.tolerance:8.0%}"
        print(f"{row.name:40}{figures}{'' if row.holds else '  MISSED'}")
    return not missteps and not faults and all(row.holds for row in rows)


def add_workload_flags(parser: argparse.ArgumentParser, num_requests: int) -> None:
    parser.add_argument("--url", required=True, help="such as http://127.0.0.1:8000")
    parser.add_argument("--requests", type=int, default=num_requests, help="default: %(default)s")
    parser.add_argument("--longest-prompt", type=int, default=LONGEST_PROMPT, help="default: %(default)s")
    parser.add_argument("--longest-reply", type=int, default=LONGEST_REPLY, help="default: %(default)s")
    parser.add_argument("--vocab", type=int, default=PackSpec.vocab, help="the pack's; default: %(default)s")


def check_workload(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    lengths = args.longest_prompt, args.longest_reply
    if args.requests < 0 or min(lengths) < 1 or sum(lengths) >= args.vocab // 2 - FIRST_WORD:
        parser.error(
            "--requests is at least 0; --longest-prompt and --longest-reply are at least 1, and together under half "
            "the vocabulary"
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_workload_flags(parser, num_requests=200)
    parser.add_argument("--plan", type=Path, metavar="FILE.json", help="compare ledger and speeds with this plan")
    args = parser.parse_args()
    check_workload(parser, args)
    try:
        with Endpoint(args.url) as endpoint:
            return 0 if run(endpoint, args) else 1
    except (EndpointError, OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    raise SystemExit(main())
