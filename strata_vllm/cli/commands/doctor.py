"""Check this machine and its software, and say what to do about each fault."""

import argparse
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

from strata_placement.sizes import MIB, parse_size
from strata_vllm.errors import StrataError
from strata_vllm.launch.checks.finding import Finding
from strata_vllm.launch.settings import Settings

_INDENT = " " * 16


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--pin",
        metavar="auto|SIZE",
        default="1GiB",
        help="The most RAM to try pinning. With auto, all that a server may take. Without this, 1GiB.",
    )
    parser.add_argument("--strata-state-dir", metavar="FOLDER", help="As for `vllm serve`.")


def run(args: argparse.Namespace) -> None:
    try:
        pin_bytes = None if args.pin.strip().lower() == "auto" else parse_size(args.pin)
    except ValueError as error:
        raise StrataError(f"--pin: {error}") from error
    has_failed = False
    for finding in _examine(Settings.parse({"state_dir": args.strata_state_dir}).state_dir, pin_bytes):
        print(f"{finding.verdict:6}{finding.topic:10}{finding.fact}")
        for line in textwrap.wrap(finding.advice, 100, break_long_words=False, break_on_hyphens=False):
            print(_INDENT + line)
        sys.stdout.flush()  # a sick driver can hang the next check
        has_failed |= finding.is_fatal
    if has_failed:
        sys.exit(1)


def _examine(state_dir: Path, pin_bytes: int | None) -> Iterator[Finding]:
    from strata_vllm.device.machine import spare_ram
    from strata_vllm.launch.checks import gpus, host, software

    yield software.check_vllm()
    yield software.check_driver()
    has_gpu, spare = False, spare_ram()  # pinning more would starve the machine
    for finding in gpus.check_gpus(max(MIB, spare if pin_bytes is None else min(pin_bytes, spare))):
        has_gpu |= finding.topic == "Card"
        yield finding
    if has_gpu:
        yield software.check_compiler()
        yield host.check_kernel_folder()
    yield host.check_cpu(has_gpu)
    yield host.check_ram()
    yield host.check_state_folder(state_dir)
