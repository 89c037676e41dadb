"""Measure a running server's decode and prefill speed, and check its replies. A synthetic pack must walk."""

import argparse
import json
import statistics
import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.harness.endpoint import Endpoint, EndpointError, TimedCompletion
from benchmarks.harness.workload import (
    BATCH,
    BATCH_REPLY,
    PREFILL,
    PROMPT,
    REPLY,
    Prompt,
    Workload,
    add_flags,
    from_flags,
    make_workload,
)
from benchmarks.pack.spec import PackSpec


@dataclass(frozen=True)
class Report:
    decode_rate: float
    decode_rates: list[float]
    prefill_tokens: int
    prefill_rate: float
    first_token_seconds: float
    batch_rate: float | None
    reply_tokens: int
    missteps: list[str]
    context_rates: dict[int, float] = field(default_factory=dict)  # of decode, by the prompt's length
    warm_up_seconds: float = 0.0  # to the first request's first token
    sample: str | None = None  # the start of a real model's reply, which only a reader can judge


def measure(
    endpoint: Endpoint, vocab: int = PackSpec.vocab, prefill: int = PREFILL, reply: int = REPLY, batched: bool = True
) -> Report:
    return run_workload(endpoint, make_workload(vocab, prefill, reply, batched))


def run_workload(endpoint: Endpoint, workload: Workload) -> Report:
    # vLLM's way and llama-server's. Otherwise a second run would find its prompts in the prefix cache.
    uncached = {"cache_salt": uuid.uuid4().hex, "cache_prompt": False}
    missteps = []

    def send(prompts: Sequence[Prompt], length: int = workload.reply_tokens) -> list[TimedCompletion]:
        replies = endpoint.stream_together(prompts, length, **uncached)
        for prompt, each in zip(prompts, replies, strict=True):
            if fault := workload.find_fault(prompt, each, length):
                missteps.append(fault)
        return replies

    warm_up, *singles = [send([prompt])[0] for prompt in (workload.warm_up, *workload.singles)]
    [long] = send([workload.long], 1)
    batch_rate = None
    if workload.batch:
        batch = send(workload.batch, BATCH_REPLY)
        seconds = max(each.arrivals[-1] for each in batch) - min(each.sent_at for each in batch)
        batch_rate = sum(len(each.arrivals) for each in batch) / seconds
    context_rates = {len(prompt): send([prompt])[0].decode_rate for prompt in workload.contexts}
    rates = [reply.decode_rate for reply in singles]
    return Report(
        decode_rate=statistics.median(rates),
        decode_rates=rates,
        prefill_tokens=len(workload.long),
        prefill_rate=len(workload.long) / long.first_token_seconds,
        first_token_seconds=statistics.median(reply.first_token_seconds for reply in singles),
        batch_rate=batch_rate,
        reply_tokens=workload.reply_tokens,
        missteps=missteps,
        context_rates=context_rates,
        warm_up_seconds=warm_up.first_token_seconds,
        sample=None if workload.walks else warm_up.text[:60],
    )


def print_report(report: Report) -> None:
    each = ", ".join(f"{rate:.1f}" for rate in report.decode_rates)
    batch = "not run" if report.batch_rate is None else f"{report.batch_rate:.1f} tok/s, prefill included"
    rows = {
        f"Decode, {PROMPT} + {report.reply_tokens} tokens": f"{report.decode_rate:.1f} tok/s (median of {each})",
        f"Prefill, {report.prefill_tokens:,} tokens": f"{report.prefill_rate:,.0f} tok/s",
        f"First token, {PROMPT}-token prompt": f"{report.first_token_seconds:.3f} s",
        f"{BATCH} requests of {PROMPT} + {BATCH_REPLY} at once": batch,
        **{f"Decode after {length:,} tokens": f"{rate:.1f} tok/s" for length, rate in report.context_rates.items()},
        **({} if report.sample is None else {"A reply begins": repr(report.sample)}),
        f"Every reply {'walks' if report.sample is None else 'is whole'}": "NO" if report.missteps else "yes",
    }
    for name, value in rows.items():
        print(f"{name:34}{value}")
    for misstep in report.missteps:
        print(f"  {misstep}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", required=True, help="such as http://127.0.0.1:8000")
    parser.add_argument("--api-key", metavar="KEY")
    add_flags(parser)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    args = parser.parse_args()
    try:
        with Endpoint(args.url, api_key=args.api_key) as endpoint:
            report = run_workload(endpoint, from_flags(args))
    except (EndpointError, ValueError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
    print_report(report)
    if args.json:
        args.json.write_text(json.dumps(asdict(report), indent=2) + "\n")
    return 1 if report.missteps else 0


if __name__ == "__main__":
    raise SystemExit(main())
