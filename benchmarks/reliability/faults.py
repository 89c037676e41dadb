"""Start a server again and again, end one of its processes each time, and see what is left behind.

Every start shares one state folder, so each also shows that the fault before it did no lasting harm.
"""

import argparse
import os
import re
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil

from benchmarks.harness.endpoint import Endpoint, EndpointError
from benchmarks.harness.metrics import metric, wait_until
from benchmarks.harness.server import STARTUP_TIMEOUT, Server, ServerError, launch, vllm_command
from benchmarks.reliability.soak import leave_mid_reply

PATIENCE_SECONDS = 90
NUM_CLIENTS, PROMPT, LONG_REPLY = 3, (11, 12, 13), 200
TITLES = {"engine": "VLLM::EngineCore", "stage0": "VLLM::Worker_PP0", "stage1": "VLLM::Worker_PP1"}


class Fault(NamedTuple):
    signal: signal.Signals
    victim: str  # the server, or one of TITLES
    moment: str  # spawning, loading or serving

    @property
    def name(self) -> str:
        return f"{self.signal.name.removeprefix('SIG').lower()}-{self.victim}-{self.moment}"


FAULTS = (
    *(Fault(signal.SIGKILL, victim, moment) for victim in TITLES for moment in ("loading", "serving")),
    *(
        Fault(number, "server", moment)
        for number in (signal.SIGKILL, signal.SIGTERM)
        for moment in ("spawning", "loading", "serving")
    ),
)


def living(server: Server) -> list[psutil.Process]:
    """By session, which orphans keep."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if os.getsid(process.pid) == server.process.pid and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def find(server: Server, title: str) -> int | None:
    for process in living(server):
        with suppress(psutil.Error):
            if title in " ".join(process.cmdline()):
                return process.pid
    return None


def shared_inodes(server: Server) -> set[int]:
    areas = []
    for process in living(server):
        with suppress(OSError):
            areas += Path(f"/proc/{process.pid}/maps").read_text().splitlines()
    return {int(area.split()[4]) for area in areas if " /dev/shm/" in area}


def wait_for_moment(server: Server, moment: str) -> None:
    def has_come() -> object:
        if moment == "spawning":
            return find(server, "multiprocessing.spawn")
        return re.search("Loading model from scratch|Starting to load model", server.log.read_text(errors="replace"))

    if moment != "serving":
        wait_until(lambda: has_come() or server.process.poll() is not None, STARTUP_TIMEOUT)
    if moment == "serving" or server.process.poll() is not None:
        server.wait_until_healthy()


def put_under_load(endpoint: Endpoint, clients: ThreadPoolExecutor) -> None:
    """First, clients that leave must free their places and change no answer."""
    answer = endpoint.complete(PROMPT, 2).tokens
    list(clients.map(leave_mid_reply, [endpoint] * NUM_CLIENTS))
    wait_until(lambda: not metric(endpoint.url, "vllm:num_requests_running"), PATIENCE_SECONDS)
    if metric(endpoint.url, "vllm:generation_tokens_total") > LONG_REPLY:
        raise EndpointError("Replies went on after their clients had left.")
    if endpoint.complete(PROMPT, 2).tokens != answer:
        raise EndpointError("An answer changed after clients had left.")
    for _ in range(NUM_CLIENTS):
        clients.submit(endpoint.stream, PROMPT, LONG_REPLY)
    wait_until(lambda: metric(endpoint.url, "vllm:num_requests_running") > 1, PATIENCE_SECONDS)


def strike(fault: Fault, server: Server, scratch: Path) -> list[str]:
    """Returns what is left. With no process, no client can be left waiting and no memory stays pinned."""
    pid = server.process.pid if fault.victim == "server" else find(server, TITLES[fault.victim])
    if pid is None:
        raise ServerError(f"The server has no process named {TITLES[fault.victim]}.")
    mapped, left = shared_inodes(server), []
    os.kill(pid, fault.signal)
    try:
        seconds = wait_until(lambda: not living(server), PATIENCE_SECONDS)
        print(f"ended in {seconds:4.1f} s with status {server.process.wait():3}", end="  ")
    except TimeoutError:
        left += [f"the process {process.name()}" for process in living(server)]
    left += [entry.path for entry in os.scandir("/dev/shm") if entry.inode() in mapped]
    return left + [str(path) for path in scratch.glob("strata-*")]


def survives(fault: Fault, command: list[str], logs: Path) -> bool:
    print(f"{fault.name:22}", end="", flush=True)
    with (
        tempfile.TemporaryDirectory() as scratch,
        ThreadPoolExecutor(NUM_CLIENTS) as clients,
        launch(command, log=logs / f"{fault.name}.log", env={"TMPDIR": scratch}) as server,
        Endpoint(server.url) as endpoint,
    ):
        wait_for_moment(server, fault.moment)
        if fault.moment == "serving":
            put_under_load(endpoint, clients)
        left = strike(fault, server, Path(scratch))
    print(f"LEFT: {', '.join(left)}" if left else "nothing left", flush=True)
    return not left


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the server.", allow_abbrev=False)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--logs", type=Path, required=True, metavar="FOLDER", help="gets each log, and the state")
    parser.add_argument("--strata-split", metavar="K", help="makes stages, of which the first two are killed too")
    names = [fault.name for fault in FAULTS]
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="FAULT", help=", ".join(names))
    args, flags = parser.parse_known_args()
    flags += ["--strata-split", args.strata_split] if args.strata_split else []
    faults = [each for each in FAULTS if each.name in args.only and (args.strata_split or "stage" not in each.victim)]
    if not faults:
        parser.error("only a server with --strata-split has stages to kill")
    try:
        command = vllm_command(args.model, "--strata-state-dir", str(args.logs / "state"), *flags)
        results = [survives(fault, command, args.logs) for fault in faults]
    except (ServerError, EndpointError, httpx.HTTPError, OSError, LookupError) as error:
        raise SystemExit(f"\nerror: {error}") from None
    return 0 if all(results) else 1


if __name__ == "__main__":
    raise SystemExit(main())
