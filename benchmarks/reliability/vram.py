"""Serve a pack under several caps, and compare what NVML counts with each cap over a mixed run.

The smallest cap is served a second time with a short context, one request and a small chunk. Default flags should cost
hardly more slots than those during a short chat.
"""

import argparse
import os
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.harness.endpoint import Endpoint, TimedCompletion
from benchmarks.harness.metrics import metric
from benchmarks.harness.server import Server, launch, vllm_command
from benchmarks.harness.workload import find_misstep, fresh_prompts
from benchmarks.pack.spec import PackSpec
from strata_placement.sizes import MIB, parse_size
from strata_vllm.device.cards import visible_cards

LEAN_FLAGS = ("--max-num-batched-tokens", "2048", "--max-model-len", "8192", "--max-num-seqs", "1")
CHAT, LONG_PROMPT, NUM_CHATS, BATCH = (256, 192), (32768, 192), 2, 8
MOST_UNUSED, LEAST_SLOT_SHARE = 300 * MIB, 0.97


@dataclass(frozen=True)
class Usage:
    peak: int
    most_unused: int  # beyond the reserve, over the phases' medians during decode
    chunk: int
    chat_slots: int


class Sampler:
    """What NVML counts for a server's processes, every few milliseconds."""

    def __init__(self, server: Server) -> None:
        self.samples: list[tuple[float, int]] = []
        self._card = visible_cards()[0]
        children = psutil.Process(server.process.pid).children(recursive=True)
        self._pids = [pid for pid in (server.process.pid, *(c.pid for c in children)) if self._card.process_bytes(pid)]
        if not self._pids:
            raise SystemExit("NVML has no figure for the server's processes on this machine.")
        self._stopped = threading.Event()
        threading.Thread(target=self._run, daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def while_decoding(self, replies: list[TimedCompletion]) -> int:
        first, last = max(reply.arrivals[8] for reply in replies), min(reply.arrivals[-1] for reply in replies)
        return int(statistics.median(held for at, held in self.samples if first <= at <= last))

    def _run(self) -> None:
        while not self._stopped.wait(0.005):
            self.samples.append((time.perf_counter(), sum(self._card.process_bytes(pid) or 0 for pid in self._pids)))


def walk(endpoint: Endpoint, prompts: list[range], length: int) -> list[TimedCompletion]:
    replies = endpoint.stream_together(prompts, length, cache_salt=os.urandom(8).hex())
    for prompt, reply in zip(prompts, replies, strict=True):
        if misstep := find_misstep(prompt, reply.tokens, length):
            raise SystemExit(misstep)
    return replies


def slots_in_chat(server: Server) -> int:
    """The fewest in the second half of a reply, when the prompt's loan is long back."""
    prompt, length = range(1000, 1000 + CHAT[0]), 2 * CHAT[1]
    seen = []
    with Endpoint(server.url) as endpoint, ThreadPoolExecutor() as pool:
        reply = pool.submit(walk, endpoint, [prompt], length)
        while not reply.done():
            seen.append((time.perf_counter(), metric(server.url, "strata_cache_slots")))
            time.sleep(0.1)
    return int(min(slots for at, slots in seen if at > reply.result()[0].arrivals[length // 2]))


def mixed_run(server: Server, cap: int, vocab: int = PackSpec.vocab) -> Usage:
    sampler, reserve = Sampler(server), int(metric(server.url, "strata_vram_ledger_bytes", item="reserve"))
    chat_slots, chunk = slots_in_chat(server), int(metric(server.url, "strata_prompt_chunk_tokens"))
    prompts = fresh_prompts([CHAT] * (NUM_CHATS + BATCH) + [LONG_PROMPT], vocab)
    phases = [*([prompt] for prompt in prompts[:NUM_CHATS]), prompts[-1:], prompts[NUM_CHATS:-1]]
    with Endpoint(server.url) as endpoint:
        least_held = min(sampler.while_decoding(walk(endpoint, phase, CHAT[1])) for phase in phases)
    sampler.stop()
    return Usage(max(held for _, held in sampler.samples), cap - reserve - least_held, chunk, chat_slots)


def report(usages: dict[str, Usage], lean_slots: int) -> bool:
    print(f"{'cap':8}{'peak MiB':>10}{'under cap by':>14}{'unused MiB':>12}{'chunk':>8}{'slots in a chat':>17}")
    for cap, usage in usages.items():
        print(
            f"{cap:8}{usage.peak // MIB:10,}{(parse_size(cap) - usage.peak) // MIB:14,}"
            f"{usage.most_unused // MIB:12,}{usage.chunk:8,}{usage.chat_slots:17,}"
        )
    smallest = min(usages, key=parse_size)
    share = usages[smallest].chat_slots / lean_slots
    print(f"At {smallest}, default flags have {share:.1%} of the {lean_slots:,} slots of {' '.join(LEAN_FLAGS)}.")
    fits = all(usage.peak < parse_size(cap) and usage.most_unused <= MOST_UNUSED for cap, usage in usages.items())
    return fits and share >= LEAST_SLOT_SHARE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pack", type=Path, help="a full-size synthetic pack")
    parser.add_argument("--caps", nargs="+", default=["12GiB", "16GiB", "24GiB"], help="served side by side")
    parser.add_argument("--logs", type=Path, default=Path("build/vram"))
    args = parser.parse_args()
    with ExitStack() as stack, ThreadPoolExecutor() as pool:

        def start(name: str, cap: str, *flags: str) -> Server:
            flags += "--strata-state-dir", stack.enter_context(tempfile.TemporaryDirectory())  # each has its own plan
            command = vllm_command(args.pack, "--strata-gpus", f"{visible_cards()[0].index}:{cap}", *flags)
            return stack.enter_context(launch(command, log=args.logs / f"{name}.log"))

        servers = {cap: start(cap, cap) for cap in args.caps}
        lean = start("lean", min(args.caps, key=parse_size), *LEAN_FLAGS)
        for server in (*servers.values(), lean):
            server.wait_until_healthy()
        usages = {cap: pool.submit(mixed_run, server, parse_size(cap)) for cap, server in servers.items()}
        lean_slots = slots_in_chat(lean)
        return 0 if report({cap: usage.result() for cap, usage in usages.items()}, lean_slots) else 1


if __name__ == "__main__":
    raise SystemExit(main())
