"""Send a running server thousands of mixed requests, check each reply, and see whether its memory grows.

The server is on this machine, has no other clients, and has a synthetic pack. Between batches of requests, some
clients leave in the middle of a reply. The first batch warms the server up, so growth counts from its end.
"""

import argparse
import time
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

import httpx
import psutil

from benchmarks.harness.endpoint import Endpoint, EndpointError
from benchmarks.harness.metrics import metric, scrape, wait_until
from benchmarks.harness.workload import FIRST_WORD
from benchmarks.reliability.stages import add_workload_flags, check_workload, count_faults, send_mixed
from strata_placement.sizes import MIB

BATCHES, DROPPED_PER_BATCH, DROPPED_REPLY = 10, 4, 200
SETTLING_SECONDS = 2.0  # the guard returns a prompt's loan, and the worker publishes its ledger
MOST_GROWTH = 64 * MIB  # allocators keep a little of what they once needed


class Usage(NamedTuple):
    vram: float  # the ledger's runtime: all but weights, and the slots and KV that trade pages by design
    ram: float  # anonymous and shared, so without the files that the system caches


def find_server(url: str) -> psutil.Process:
    port = urlsplit(url).port
    for each in psutil.net_connections("tcp"):
        if each.status == psutil.CONN_LISTEN and each.laddr and each.laddr.port == port and each.pid:
            return psutil.Process(each.pid)
    raise ValueError(f"no process of yours listens on the port of {url}; run this on the server's machine, as its user")


def ram_bytes(server: psutil.Process) -> int:
    total = 0
    for process in (server, *server.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            areas = process.memory_maps()
            total += sum(area.anonymous if _is_a_file(area.path) else area.pss for area in areas)
            total += sum(area.swap for area in areas)
    return total


def _is_a_file(path: str) -> bool:
    return path.startswith("/") and not path.startswith(("/dev/", "/memfd:"))


def measure(url: str, server: psutil.Process) -> Usage:
    wait_until(lambda: not metric(url, "vllm:num_requests_running") + metric(url, "vllm:num_requests_waiting"))
    time.sleep(SETTLING_SECONDS)
    ledger = [sample for sample in scrape(url) if sample.name == "strata_vram_ledger_bytes"]
    return Usage(sum(sample.value for sample in ledger if sample.labels["item"] == "runtime"), ram_bytes(server))


def leave_mid_reply(endpoint: Endpoint) -> None:
    body = {"model": endpoint.model, "prompt": [FIRST_WORD], "max_tokens": DROPPED_REPLY, "ignore_eos": True}
    url = f"{endpoint.url}/v1/completions"
    with httpx.stream("POST", url, json=body | {"stream": True}, trust_env=False, timeout=900) as response:
        next(response.raise_for_status().iter_lines())


def report(usages: list[Usage], failures: list[str], faults: float) -> bool:
    """Growth is to the least of the last three batches: a leak raises them all, and a passing peak does not."""
    last = usages[1:][-3:] or usages
    growth = Usage(*(min(values) - first for first, *values in zip(usages[0], *last, strict=True)))
    print(f"{len(failures)} wrong replies, {faults:g} stalls or lacks of VRAM.")
    for failure in failures:
        print(f"  {failure}")
    print(f"Growth in MiB: VRAM {growth.vram / MIB:+,.0f}, RAM {growth.ram / MIB:+,.0f}; {MOST_GROWTH // MIB} allowed.")
    return not failures and not faults and max(growth) <= MOST_GROWTH


def run(endpoint: Endpoint, args: argparse.Namespace) -> bool:
    server, before = find_server(endpoint.url), count_faults(endpoint.url)
    usages, failures, sent = [], [], 0
    print(f"{'requests':>8}{'wrong':>7}{'runtime VRAM, MiB':>19}{'RAM, MiB':>10}")
    for batch in range(args.batches):
        count = args.requests * (batch + 1) // args.batches - sent
        for _ in range(DROPPED_PER_BATCH):
            leave_mid_reply(endpoint)
        failures += send_mixed(endpoint, count, args.vocab, args.longest_prompt, args.longest_reply, seed=batch)
        sent += count
        usages.append(usage := measure(endpoint.url, server))
        print(f"{sent:8,}{len(failures):7,}{usage.vram / MIB:19,.0f}{usage.ram / MIB:10,.0f}", flush=True)
    return report(usages, failures, count_faults(endpoint.url) - before)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_workload_flags(parser, num_requests=2000)
    parser.add_argument("--batches", type=int, default=BATCHES, help="each ends in a measurement; default: %(default)s")
    args = parser.parse_args()
    check_workload(parser, args)
    if not 2 <= args.batches <= args.requests:
        parser.error("--batches is from 2 to --requests")
    try:
        with Endpoint(args.url) as endpoint:
            return 0 if run(endpoint, args) else 1
    except (EndpointError, httpx.HTTPError, OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    raise SystemExit(main())
