"""The whole benchmark: make a pack, serve it, and print the speed table and the logprob check.

The pack's n-gram table has the real one's size, lies on disk, and is dropped from the page cache before each server
starts, unless it is a --small-table. Flags after `--` go to the servers that are timed.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

from benchmarks.desktop import host as desktop
from benchmarks.harness.endpoint import Endpoint, EndpointError
from benchmarks.harness.metrics import metric
from benchmarks.harness.server import ServerError, importing_checkout, launch, vllm_command
from benchmarks.harness.workload import FIRST_WORD, make_workload, with_twins
from benchmarks.pack.spec import PACKS, REAL_PLE_ROWS, RECORDED_PACKS, PackSpec
from benchmarks.pack.writer import shard_paths, write_split_pack
from benchmarks.speed import agents, long_context, tiers, turns
from benchmarks.speed.results import Run, append_run, format_tables
from benchmarks.steps import report as steps
from strata_placement.sizes import GIB, parse_size
from strata_vllm.bench.measure import run_workload
from strata_vllm.bench.workload import PROMPT, REPLY
from strata_vllm.device import cards, machine
from strata_vllm.launch.finding.draft import with_draft
from strata_vllm.launch.finding.locate import open_checkpoint

CONTEXT = 32768
LATE_COMPILATION = "JIT compilation during inference"  # vLLM's warning


@dataclass(frozen=True)
class Setup:
    cap: int
    is_desktop: bool

    @classmethod
    def parse(cls, text: str) -> "Setup":
        profile, _, cap = text.lower().rpartition(":")
        if profile not in ("", "desktop"):
            raise ValueError(text)
        return cls(parse_size(cap), bool(profile))

    def __str__(self) -> str:
        return f"{'desktop' if self.is_desktop else 'host'}-{self.cap / GIB:g}GiB"


@contextmanager
def pack_files(spec: PackSpec, args: argparse.Namespace) -> Iterator[tuple[Path, Path]]:
    """The first shard and the table. A pack that --keep left is used again."""
    stem = args.ram_folder / f"strata-{spec.pack}-{spec.layers}-layers-seed-{spec.seed}{'-small' * args.small_table}"
    first, table = shard_paths(stem, args.disk_folder)
    try:
        if not (first.exists() and table.exists()):
            write_split_pack(stem, spec, args.disk_folder)
        yield first, table
    finally:
        for path in () if args.keep else (first, table, first.with_name(table.name)):
            path.unlink(missing_ok=True)


def drop_from_page_cache(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(files: tuple[Path, Path], setup: Setup, args: argparse.Namespace) -> tuple[Run, bool]:
    """With whether no kernel compiled during a request, and any long contexts met their target."""
    (pack, table), state, log = files, args.logs / "state", args.logs / f"{setup}.log"
    flags = ["--strata-gpus", f"0:{setup.cap}B", "--strata-state-dir", str(state)]
    flags += [] if args.context else ["--max-model-len", str(CONTEXT)]
    flags += [*steps.FLAGS, *agents.FLAGS * args.agents, *turns.FLAGS * args.turns]
    command = vllm_command(pack, *flags, *args.flags)
    for kept in ("profiles", "plans"):  # an earlier run's would warm the cache, or hold this run to its choices
        shutil.rmtree(state / kept, ignore_errors=True)

    def forget_rows() -> None:
        if not args.small_table:
            drop_from_page_cache(table)

    forget_rows()
    with ExitStack() as stack:
        if setup.is_desktop:
            stack.enter_context(desktop.busy_link())
            command = [*desktop.command_prefix(), *command, *desktop.FLAGS]
        server = stack.enter_context(launch(command, log=log, env=importing_checkout() | steps.ENV))
        server.wait_until_healthy()
        endpoint = stack.enter_context(Endpoint(server.url))
        report = run_workload(endpoint, make_workload(batched=not args.no_batch))
        start_seconds = server.startup_seconds + report.warm_up_seconds
        run = Run("Desktop" if setup.is_desktop else "Host", str(setup), setup.cap, report, start_seconds)
        append_run(args.logs / "runs.jsonl", run)
        print(f"\n{format_tables([run], has_ratios=False)}", flush=True)
        if args.agents:
            agents.report_agents(endpoint)
        if args.turns:
            turns.report_turns(endpoint)
        if args.tiers:
            tiers.report_tiers(endpoint, server.process.pid)
        for length in args.rows:
            compare_rows(endpoint, table, length)
        is_fast = not args.context or long_context.report_contexts(endpoint, args.context)
        if args.trace:
            forget_rows()
            model = with_draft(open_checkpoint(str(pack)), "auto").spec
            prompt = with_twins(range(FIRST_WORD, FIRST_WORD + PROMPT), REPLY, PackSpec.vocab)
            steps.report_steps(endpoint, model, prompt, args.logs / f"{setup}.json")
    late = [line for line in log.read_text(errors="replace").splitlines() if LATE_COMPILATION in line]
    print(*late or ["No kernel compiled during a request."], sep="\n", flush=True)
    return run, is_fast and not late


def compare_rows(endpoint: Endpoint, table: Path, length: int) -> None:
    """A prompt's second run finds its rows in the page cache, as if the table were in RAM."""
    drop_from_page_cache(table)
    prompt = range(FIRST_WORD, FIRST_WORD + length)
    for place in ("on disk", "in RAM"):
        chunk = metric(endpoint.url, "strata_prompt_chunk_tokens")  # cached conversations shrink it on a small card
        rate = length / endpoint.stream(prompt, 1, cache_salt=uuid4().hex).first_token_seconds
        print(f"Prefill of {length:,} tokens, rows {place}: {rate:,.0f} tok/s, in chunks of up to {chunk:,.0f}")


def check_logprobs(args: argparse.Namespace) -> bool:
    command = [sys.executable, "-m", "benchmarks.accuracy.logprob_check", "--pack", args.pack, "--draft", "--jobs", "2"]
    command += ["--work", str(args.ram_folder), "--logs", str(args.logs)]
    flags = ["--strata-gpus", "0:8GiB", "--strata-cache", "512MiB", "--max-model-len", str(CONTEXT)]
    flags += ["--strata-cpu-threads", str(max(1, machine.allowed_threads() // 2 - 2))]
    flags += ["--strata-kv-resident", "2K"] * bool(args.context)
    return subprocess.run([*command, "--", *flags]).returncode == 0


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add(
        "setups", nargs="*", type=Setup.parse, metavar="[desktop:]CAP", help="a server for each; default: desktop:24GiB"
    )
    add("--pack", choices=PACKS, default="iq3_s")
    add("--seed", type=int, default=PackSpec.seed, help="of the pack; the logprob check has small ones of its own")
    add("--layers", type=int, default=PackSpec.layers, help="default: %(default)s")
    add("--ram-folder", type=Path, default=Path("/dev/shm"), help="for 39 to 84 GB of weights; default: %(default)s")
    add("--disk-folder", type=Path, default=Path("/var/tmp"), help="for the 29 GB table; default: %(default)s")
    add("--small-table", action="store_true", help="an n-gram table of 94 MB, which stays in RAM")
    add("--no-batch", action="store_true", help="leave out the 8 requests at once")
    add("--keep", action="store_true", help="leave the pack for the next run")
    add("--trace", action="store_true", help="also show where a step's time and bytes go")
    add("--agents", action="store_true", help="also time decode that is sampled, under a grammar, and of edits")
    add("--turns", action="store_true", help="also time an agent's turns, and long prompts beside a reply")
    add("--tiers", action="store_true", help="also give the misses from disk and the peak of RAM, for --strata-ram")
    add("--rows", type=int, nargs="+", default=[], metavar="N", help="also time N tokens with their rows in RAM")
    add("--context", type=int, nargs="+", default=[], metavar="N", help="leave the context open, and time N tokens")
    add("--no-check", action="store_true", help="leave out the logprob check")
    add("--logs", type=Path, default=Path("build/benchmark"), help="for logs and runs.jsonl; default: %(default)s")
    split = argv.index("--") if "--" in argv else len(argv)
    args = parser.parse_args(argv[:split])
    args.flags, args.setups = argv[split + 1 :], args.setups or [Setup(24 * GIB, is_desktop=True)]
    if args.seed < 0 or args.layers < 4:
        parser.error("the least values are --seed 0 and --layers 4")
    if not all(0 < length < CONTEXT for length in args.rows):
        parser.error(f"--rows takes lengths from 1 to {CONTEXT - 1:,}")
    if min(args.context, default=CONTEXT) < long_context.SHORT:
        parser.error(f"--context takes lengths from {long_context.SHORT:,}")
    if args.pack not in RECORDED_PACKS and not args.no_check:
        parser.error(f"the logprob check has no reference for {args.pack}; add --no-check")
    if not cards.visible_cards():
        parser.error("no GPU is visible")
    is_ram_short = args.tiers and "--strata-ram" in (flag.partition("=")[0] for flag in args.flags)
    on_disk = args.ram_folder if is_ram_short else args.disk_folder
    if not (args.ram_folder.is_dir() and args.disk_folder.is_dir()) or machine.is_in_ram([on_disk]):
        parser.error(f"--ram-folder and --disk-folder must exist, and {on_disk} must be on a disk")
    return args


def main() -> int:
    args = parse_arguments(sys.argv[1:])
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # unwind, which stops the servers
    rows = PackSpec.ple_rows if args.small_table else REAL_PLE_ROWS
    spec, passed = PackSpec(args.pack, args.layers, seed=args.seed, ple_rows=rows), []
    args.logs.mkdir(parents=True, exist_ok=True)
    try:
        with pack_files(spec, args) as files:
            for setup in args.setups:
                run, has_passed = measure(files, setup, args)
                passed += [has_passed, not run.report.missteps]
    except (ServerError, EndpointError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
    passed.append(args.no_check or check_logprobs(args))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    raise SystemExit(main())
