"""Measure decode and prefill speed on a server that serves a pack from make_pack, and check that replies walk."""

import argparse
import itertools
import json
import statistics
import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmarks.endpoint import Endpoint, EndpointError, TimedCompletion
from benchmarks.pack.spec import PackSpec

FIRST_WORD = 96  # lower ids are single characters
PROMPT, REPLY, REPEATS = 256, 512, 3
BATCH, BATCH_REPLY = 8, 256
PREFILL = 8192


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


def find_misstep(prompt: Sequence[int], reply: Sequence[int], length: int) -> str | None:
    """Say where `reply` fails to continue `prompt` for `length` tokens, if it does."""
    for step, token in enumerate(reply):
        if token != (expected := prompt[-1] + 1 + step):
            return f"prompt from id {prompt[0]}: token {step} of the reply is {token}, not {expected}"
    if len(reply) != length:
        return f"prompt from id {prompt[0]}: the reply has {len(reply)} tokens, not {length}"
    return None


def fresh_prompts(shapes: Sequence[tuple[int, int]], vocab: int) -> list[range]:
    """A prompt for each (prompt, reply) length, as far apart as they fit: near ids share their experts.

    The vocabulary's upper half is left out, because it holds the wrong drafts and the EOS ids.
    """
    spans = [prompt + reply for prompt, reply in shapes]
    spare = vocab // 2 - FIRST_WORD - sum(spans)
    if spare < 0:
        raise ValueError(f"the workload needs a vocabulary of {2 * (FIRST_WORD + sum(spans))}, or a shorter --prefill")
    starts = itertools.accumulate((span + spare // len(spans) for span in spans[:-1]), initial=FIRST_WORD)
    return [range(start, start + prompt) for start, (prompt, _) in zip(starts, shapes, strict=True)]


def measure(
    endpoint: Endpoint, vocab: int = PackSpec.vocab, prefill: int = PREFILL, reply: int = REPLY, batched: bool = True
) -> Report:
    shapes = [(PROMPT, reply)] * (1 + REPEATS) + [(prefill, 1)] + [(PROMPT, BATCH_REPLY)] * BATCH
    unused = iter(fresh_prompts(shapes, vocab))
    salt = uuid.uuid4().hex  # or a second run would find its prompts in the prefix cache
    missteps = []

    def send(count: int, length: int) -> list[TimedCompletion]:
        prompts = list(itertools.islice(unused, count))
        replies = endpoint.stream_together(prompts, length, cache_salt=salt)
        for prompt, each in zip(prompts, replies, strict=True):
            if misstep := find_misstep(prompt, each.tokens, length):
                missteps.append(misstep)
        return replies

    _warm_up, *singles = [send(1, reply)[0] for _ in range(1 + REPEATS)]
    [long] = send(1, 1)
    batch_rate = None
    if batched:
        batch = send(BATCH, BATCH_REPLY)
        seconds = max(each.arrivals[-1] for each in batch) - min(each.sent_at for each in batch)
        batch_rate = sum(len(each.tokens) for each in batch) / seconds
    rates = [reply.decode_rate for reply in singles]
    return Report(
        decode_rate=statistics.median(rates),
        decode_rates=rates,
        prefill_tokens=prefill,
        prefill_rate=prefill / long.first_token_seconds,
        first_token_seconds=statistics.median(reply.first_token_seconds for reply in singles),
        batch_rate=batch_rate,
        reply_tokens=reply,
        missteps=missteps,
    )


def print_report(report: Report) -> None:
    each = ", ".join(f"{rate:.1f}" for rate in report.decode_rates)
    batch = "not run" if report.batch_rate is None else f"{report.batch_rate:.1f} tok/s, prefill included"
    rows = {
        f"Decode, {PROMPT} + {report.reply_tokens} tokens": f"{report.decode_rate:.1f} tok/s (median of {each})",
        f"Prefill, {report.prefill_tokens:,} tokens": f"{report.prefill_rate:,.0f} tok/s",
        f"First token, {PROMPT}-token prompt": f"{report.first_token_seconds:.3f} s",
        f"{BATCH} requests of {PROMPT} + {BATCH_REPLY} at once": batch,
        "Every reply walks": "NO" if report.missteps else "yes",
    }
    for name, value in rows.items():
        print(f"{name:34}{value}")
    for misstep in report.missteps:
        print(f"  {misstep}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", required=True, help="such as http://127.0.0.1:8000")
    parser.add_argument("--vocab", type=int, default=PackSpec.vocab, help="the pack's; default: %(default)s")
    parser.add_argument("--prefill", type=int, default=PREFILL, help="tokens of the long prompt; default: %(default)s")
    parser.add_argument("--reply", type=int, default=REPLY, help="tokens of each single reply; default: %(default)s")
    parser.add_argument("--no-batch", action="store_true", help="leave out the requests at once")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    args = parser.parse_args()
    if args.prefill < 1 or args.reply < 2:
        parser.error("--prefill is at least 1, and --reply at least 2")
    try:
        with Endpoint(args.url) as endpoint:
            report = measure(endpoint, args.vocab, args.prefill, args.reply, not args.no_batch)
    except (EndpointError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None
    print_report(report)
    if args.json:
        args.json.write_text(json.dumps(asdict(report), indent=2) + "\n")
    return 1 if report.missteps else 0


if __name__ == "__main__":
    raise SystemExit(main())
