"""While a server answers requests, take all but 50 MiB of its card and let go, again and again.

No request may fail or change its answer, and the slots must come back. The server serves a synthetic pack.
"""

import argparse
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import torch

from benchmarks.harness.endpoint import Completion, Endpoint
from benchmarks.harness.metrics import metric, wait_until
from strata_placement.sizes import MIB
from strata_vllm.device.cards import visible_cards

LEFT_FREE, HOLD_SECONDS = 50 * MIB, 2.0
PROMPTS = (range(2000, 2256), range(9000, 11000))  # one for each way of prefilling
REPLY = 96


def ask(endpoint: Endpoint, prompt: range) -> Completion:
    return endpoint.complete(prompt, REPLY, logprobs=1, cache_salt=os.urandom(8).hex())


def keep_asking(endpoint: Endpoint, prompt: range, stopped: threading.Event) -> list[Completion]:
    replies = []
    while not stopped.is_set():
        replies.append(ask(endpoint, prompt))
    return replies


def take_vram() -> tuple[list[torch.Tensor], int]:
    """Returns what it took, and the least free memory that it saw."""
    card, taken = visible_cards()[0], []
    while (free := card.free_bytes()) > LEFT_FREE + 2 * MIB:
        size = free - LEFT_FREE if free < 1024 * MIB else free - 512 * MIB
        with suppress(torch.OutOfMemoryError):  # the server took some first
            taken.append(torch.empty(max(size // (2 * MIB) * 2 * MIB, MIB), dtype=torch.uint8, device="cuda"))
    return taken, free


def held_bytes(url: str) -> float:
    return sum(metric(url, "strata_vram_ledger_bytes", item=item) for item in ("slots", "conversations"))


def squeeze(url: str, rounds: int) -> bool:
    torch.empty(1, device="cuda")  # this process's own context is not part of the test
    with Endpoint(url) as endpoint, ThreadPoolExecutor() as pool:
        expected = [ask(endpoint, prompt) for prompt in PROMPTS]
        time.sleep(1.5)
        slots, held = metric(url, "strata_cache_slots"), held_bytes(url)
        stopped = threading.Event()
        streams = [pool.submit(keep_asking, endpoint, prompt, stopped) for prompt in PROMPTS]
        try:
            for number in range(rounds):
                taken, free = take_vram()
                time.sleep(HOLD_SECONDS)
                squeezed = metric(url, "strata_cache_slots")
                del taken
                torch.cuda.empty_cache()
                seconds = wait_until(lambda: held_bytes(url) > held - 128 * MIB)
                print(f"round {number + 1}: {free // MIB} MiB free, {squeezed:,.0f} slots; back in {seconds:.1f} s")
        finally:
            stopped.set()
        pairs = [(reply, first) for stream, first in zip(streams, expected, strict=True) for reply in stream.result()]
    time.sleep(1.5)
    num_same = sum(reply.tokens == first.tokens for reply, first in pairs)
    worst = max(
        abs(ours[token] - theirs[token])
        for reply, first in pairs
        if reply.tokens == first.tokens
        for token, ours, theirs in zip(reply.tokens, reply.logprobs, first.logprobs, strict=True)
    )
    print(f"{len(pairs)} requests, none failed, {num_same} with the same tokens; logprobs moved by at most {worst:.4f}")
    print(f"slots before {slots:,.0f}, after {metric(url, 'strata_cache_slots'):,.0f}")
    print(f"pages shed {metric(url, 'strata_cache_pages_shed_total'):.0f}")
    print(f"steps out of memory {metric(url, 'strata_out_of_memory_total'):.0f}")
    return num_same == len(pairs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", required=True, help="such as http://127.0.0.1:8000")
    parser.add_argument("--rounds", type=int, default=10)
    args = parser.parse_args()
    return 0 if squeeze(args.url, args.rounds) else 1


if __name__ == "__main__":
    raise SystemExit(main())
