"""Serve a pack as two stages, time each alone with every number of drafts, and save the times for the replay.

Flags after `--` go to the server, and must give it two stages. They may be parts of one GPU.
"""

import argparse
import statistics
import sys
import tempfile
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.harness.endpoint import Endpoint, EndpointError
from benchmarks.harness.metrics import scrape
from benchmarks.harness.server import ServerError, serve
from benchmarks.harness.workload import find_misstep, fresh_prompts, with_twins
from benchmarks.overlap.times import StageTimes, WindowTimes
from benchmarks.pack.spec import PackSpec
from benchmarks.steps.report import ENV
from strata_placement.options import MOST_DRAFT_TOKENS

FLAGS = ["--strata-draft-tokens", str(MOST_DRAFT_TOKENS), "--max-num-seqs", "1", "--strata-helpers", "none"]
FLAGS += ["--scheduler-cls", "benchmarks.speed.draft_switch.SwitchingScheduler"]
FLAGS += ["--worker-extension-cls", "benchmarks.overlap.recorder.StageRecorder"]
PROMPT = 64


def shared_wait(url: str) -> list[float]:
    """By stage, the seconds so far that it has waited for the CPU and the disk."""
    waits = [each for each in scrape(url) if each.name == "strata_lane_wait_seconds_total"]
    shared = [each for each in waits if each.labels["lane"] in ("cpu", "disk")]
    return [sum(each.value for each in shared if each.labels["stage"] == stage) for stage in "01"]


def record(endpoint: Endpoint, prompts: Sequence[Sequence[int]], length: int, source: str) -> tuple[StageTimes, int]:
    """A prompt for each number of drafts, and two more. Also returns how many replies did not walk."""
    left, missteps = iter(prompts), []

    def ask(method: str) -> Any:
        return endpoint.call("/collective_rpc", {"method": method})["results"]

    def reply(**asked: int) -> None:
        prompt = next(left)
        answer = endpoint.stream(prompt, length, vllm_xargs=asked | {"repeats": 0}, cache_salt=uuid.uuid4().hex)
        missteps.append(find_misstep(prompt, answer.tokens, length))

    reply(drafts=MOST_DRAFT_TOKENS // 2, overlaps=1)  # it warms the caches, and checks that the overlap runs
    if len(ask("time_stage")) != 2:
        raise EndpointError("The flags must give the server two stages.")
    windows, preparing = [], []
    for drafts in range(MOST_DRAFT_TOKENS + 1):
        before = shared_wait(endpoint.url)
        reply(drafts=drafts)
        first, last = ask("stage_times")
        waits = [now - then for now, then in zip(shared_wait(endpoint.url), before, strict=True)]
        firsts, lasts = first[str(drafts)], last[str(drafts)]
        windows.append(WindowTimes(first=firsts, last=lasts, shared=min(waits) / len(firsts)))
        preparing += last["preparing"]
    state_copy = ask("time_state_copy")[0]
    ask("time_draft_passes")
    reply(drafts=MOST_DRAFT_TOKENS // 2 + 2)
    medians = {"preparing": preparing, "draft_pass": ask("stage_times")[1]["draft_pass"]}
    parts = {name: statistics.median(values) for name, values in medians.items()}
    return StageTimes(source=source, windows=windows, state_copy=state_copy, **parts), sum(map(bool, missteps))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pack", type=Path, help="from benchmarks.pack.make")
    parser.add_argument("--out", type=Path, required=True, help="for the times; the server's log goes beside it")
    parser.add_argument("--reply", type=int, default=160, help="tokens, for each number; default: %(default)s")
    parser.add_argument("--vocab", type=int, default=PackSpec.vocab, help="the pack's; default: %(default)s")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args, flags = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]
    if args.reply < 4 * (MOST_DRAFT_TOKENS + 1) or not args.out.parent.is_dir():
        parser.error(f"--reply is at least {4 * (MOST_DRAFT_TOKENS + 1)}, and --out is in a folder that exists")
    try:
        runs = fresh_prompts([(PROMPT, args.reply)] * (MOST_DRAFT_TOKENS + 3), args.vocab)
        prompts, log = [with_twins(run, args.reply, args.vocab) for run in runs], args.out.with_suffix(".log")
        with (
            tempfile.TemporaryDirectory() as state,
            serve(args.pack, *FLAGS, "--strata-state-dir", state, *flags, log=log, env=ENV) as server,
            Endpoint(server.url) as endpoint,
        ):
            times, num_missteps = record(endpoint, prompts, args.reply, f"{args.pack.name} with {' '.join(flags)}")
            overlaps = [each for each in scrape(server.url) if each.name == "strata_overlapped_windows_total"]
    except (ServerError, EndpointError, OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None
    args.out.write_text(times.model_dump_json())
    for drafts, window in enumerate(times.windows):
        first, last = (1e3 * statistics.median(each) for each in (window.first, window.last))
        print(f"{drafts} drafts: {first:.2f} ms on the first stage, and {last:.2f} ms on the last")
    fates = ", ".join(f"{each.value:.0f} {each.labels['outcome']}" for each in overlaps)
    print(f"Overlapped windows: {fates}. Replies that did not walk: {num_missteps}.")
    return bool(num_missteps)


if __name__ == "__main__":
    raise SystemExit(main())
