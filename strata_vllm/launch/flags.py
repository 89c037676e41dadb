"""The command line."""

import argparse

PREFIX = "strata_"


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("Strata", "Serve mixture-of-experts models larger than VRAM.")
    group.add_argument("--plugin", type=str.lower, choices=["strata"], help="Turn Strata on.")
    group.add_argument(
        "--strata-gpus",
        metavar="GPU[:CAP],...",
        help="The cards that may be used, by index in nvidia-smi or UUID, each with an optional cap on all that Strata "
        "holds on it, as in 0:24GiB,1. A GPU listed twice, with caps, makes two cards. Without this, all.",
    )
    group.add_argument(
        "--strata-split",
        metavar="auto|K1,K2",
        help="The first layer of each stage after the first. Without this, auto: the planner's choice.",
    )
    group.add_argument(
        "--strata-gpu-order",
        metavar="auto|as-given",
        help="Whether the stages keep the order in which their cards are listed. Without this, auto.",
    )
    group.add_argument(
        "--strata-helpers",
        metavar="auto|none|GPU,...",
        help="The cards that hold and compute experts for a stage. Without this, auto: the planner's choice.",
    )
    group.add_argument(
        "--strata-workload",
        metavar="chat|agent|batch",
        help="The mix of prompt and reply that several cards are planned for. Without this, chat.",
    )
    group.add_argument(
        "--strata-cache",
        metavar="auto|SIZE",
        help="The most VRAM for cached experts, on each card. Without this, auto: all that is left.",
    )
    group.add_argument(
        "--strata-reserve",
        metavar="SIZE[,...]",
        help="VRAM to keep free on a card and inside its cap: one size, or one for each card. Without this, 700MiB.",
    )
    group.add_argument(
        "--strata-state-dir",
        metavar="FOLDER",
        help="Where Strata keeps files between starts. Without this, $XDG_STATE_HOME/strata or ~/.local/state/strata.",
    )
    group.add_argument(
        "--strata-ram",
        metavar="auto|SIZE",
        help="The most RAM for weights. Experts beyond it are read from the model's files. Without this, auto: what is "
        "available, less a margin.",
    )
    group.add_argument(
        "--strata-cpu-share",
        metavar="auto|F",
        help="The share of missed experts that the CPU computes, from 0 to 1. Without this, auto: by measurement.",
    )
    group.add_argument(
        "--strata-cpu-threads",
        metavar="auto|N",
        help="Threads that compute experts. Without this, auto: the CPUs that may be used, less two beside a GPU.",
    )
    group.add_argument(
        "--strata-libggml", metavar="FILE", help="Your own libggml-cpu.so, with its libggml-base.so beside it."
    )
    group.add_argument(
        "--strata-profile",
        metavar="FILE",
        help="An expert-profile.bin to warm the caches from. Without this, the profile that the last run saved.",
    )
    group.add_argument("--strata-trace", metavar="FILE", help="Record routing in this new file. Slows each step.")
    group.add_argument(
        "--strata-mtp",
        metavar="auto|off|PATH|REPO[:QUANT]",
        help="The MTP block that drafts tokens. Without this, auto: the model's own, or an mtp-*.gguf beside it.",
    )
    group.add_argument(
        "--strata-draft-tokens",
        metavar="auto|N",
        help="Drafts in each step, from 0 to 7. Without this, auto: whichever of 0 to 3 is measured to be fastest.",
    )
    group.add_argument(
        "--strata-draft-min-p",
        metavar="P",
        help="Drop a draft, and those after it, if the MTP block gives it less than this probability. Without this, 0.",
    )
    group.add_argument(
        "--strata-disk-cache",
        metavar="SIZE|off",
        help="Keep up to this much of conversations' KV and recurrent state in the state folder, for later requests "
        "and later starts. The files are as private as the prompts. Without this, off.",
    )


def given_settings(args: argparse.Namespace) -> dict[str, str]:
    flags = vars(args).items()
    return {name.removeprefix(PREFIX): value for name, value in flags if name.startswith(PREFIX) and value is not None}
