"""What too little RAM costs: a long prompt, decode before and after it, the misses from disk, and peak memory."""

import re
import time
from pathlib import Path
from uuid import uuid4

import psutil

from benchmarks.harness.endpoint import Endpoint, EndpointError
from benchmarks.harness.metrics import metric
from benchmarks.harness.workload import PREFILL, PROMPT, REPLY, find_misstep, fresh_prompts, with_twins
from benchmarks.pack.spec import PackSpec
from strata_placement.sizes import format_size

METRICS_SECONDS = 2.5  # workers publish each second


def report_tiers(endpoint: Endpoint, server_pid: int, vocab: int = PackSpec.vocab) -> None:
    def missed() -> tuple[float, float]:
        time.sleep(METRICS_SECONDS)
        name = "strata_missed_experts_total"
        return metric(endpoint.url, name, tier="disk"), metric(endpoint.url, name)

    before = missed()
    for run in fresh_prompts([(PROMPT, REPLY), (PROMPT, REPLY), (PREFILL, REPLY)], vocab):
        prompt = with_twins(run, REPLY, vocab)
        reply, after = endpoint.stream(prompt, REPLY, cache_salt=uuid4().hex), missed()
        if misstep := find_misstep(prompt, reply.tokens, REPLY):
            raise EndpointError(f"A reply does not walk: {misstep}")
        (from_disk, in_all), before = (now - then for now, then in zip(after, before, strict=True)), after
        share = f"{from_disk / in_all:.2%} of misses from disk" if in_all else "RAM holds every expert"
        rates = f"prefill {len(prompt) / reply.first_token_seconds:,.0f} tok/s, then decode {reply.decode_rate:.1f}"
        print(f"{len(prompt):,} tokens: {rates}; {share}", flush=True)
    print(f"Peak resident memory: {format_size(peak_resident_bytes(server_pid))}")


def peak_resident_bytes(pid: int) -> int:
    """The sum of each process's own peak, less what that counts twice: the pages that they share now.

    A share of what other programs have mapped too is also left out, so run no other server of the same files.
    """
    root = psutil.Process(pid)
    processes = root, *root.children(recursive=True)
    statuses = (Path(f"/proc/{each.pid}/status").read_text() for each in processes)
    peaks = sum(int(kib) << 10 for status in statuses for kib in re.findall(r"VmHWM:\s*(\d+)", status))
    return peaks - sum(usage.rss - usage.pss for usage in (each.memory_full_info() for each in processes))
