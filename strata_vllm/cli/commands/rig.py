"""Probe this machine and print its rig file, for `strata plan --rig`."""

import argparse
from pathlib import Path

from strata_placement.rig_file import format_rig


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--disk",
        metavar="FOLDER",
        type=Path,
        default=Path.home(),
        help="A folder on the models' disk, where a temporary file is timed. Without this, your home folder.",
    )


def run(args: argparse.Namespace) -> None:
    from strata_vllm.launch.probing.rig import probe_rig

    print(format_rig(probe_rig(args.disk.expanduser())), end="")
