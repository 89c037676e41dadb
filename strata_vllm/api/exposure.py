"""What other machines can reach, and what they are told: nothing, until the user says otherwise."""

import argparse
import os

from strata_vllm.errors import StrataError

LOOPBACK = "127.0.0.1"


def listen_locally(args: argparse.Namespace) -> None:
    """Call it before vLLM binds the server's socket, which it does before it looks at the engine's arguments."""
    if getattr(args, "host", LOOPBACK) is None:
        args.host = LOOPBACK


def keep_python_server() -> None:
    """Left to choose, vLLM would plan the whole start once more, only to find that plugins need that one."""
    if os.environ.get("VLLM_USE_RUST_FRONTEND", "").strip().lower() == "auto":
        os.environ["VLLM_USE_RUST_FRONTEND"] = "0"


def keep_engine_private() -> None:
    # All of an engine's processes are on one machine, whatever the shell has set up for a cluster.
    os.environ.update(VLLM_HOST_IP=LOOPBACK, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")


def given_keys(args: argparse.Namespace) -> list[str]:
    return [key for key in args.api_key or [os.environ.get("VLLM_API_KEY")] if key]


def refuse_unguarded(args: argparse.Namespace) -> None:
    """A key that would guard nothing is worse than none."""
    if args.api_key and not all(key and key.strip() for key in args.api_key):
        raise StrataError("--api-key is empty. If a shell variable should hold the key, check that it is set.")
    if not all(key.isascii() for key in given_keys(args)):
        raise StrataError("The API key has characters that an HTTP header cannot carry. Use only ASCII.")
    if getattr(args, "grpc", False) and given_keys(args):
        raise StrataError("--grpc does not work with an API key: Strata cannot guard that server. Leave it out.")
