"""Say why the server cannot listen. vLLM lets the system's errors through, and those name no address, file or flag."""

import os
from collections.abc import Callable
from typing import Any

from vllm.entrypoints.launchers import launcher

from strata_patches.replace import replace


def apply(refusal: Callable[[str], Exception]) -> None:
    @replace(launcher, "create_server_socket", expects=("addr",))
    def on_port(stock: Any, addr: tuple[str, int], **kwargs: Any) -> Any:
        try:
            return stock(addr, **kwargs)
        except (OSError, OverflowError) as error:
            raise refusal(
                f"Port {addr[1]} of {addr[0] or 'this machine'} cannot be used: {getattr(error, 'strerror', error)}. "
                "Stop the program that has it, or change --port or --host."
            ) from error

    @replace(launcher, "create_server_unix_socket", expects=("path",))
    def on_path(stock: Any, path: str) -> Any:
        try:
            return stock(path)
        except OSError as error:
            raise refusal(
                f"--uds {path} cannot be used: {error.strerror or error}. If an old server left it, remove it."
            ) from error

    @replace(launcher, "validate_api_server_args", expects=("args",))
    def check_tls_files(stock: Any, args: Any) -> None:
        for name in ("ssl_keyfile", "ssl_certfile", "ssl_ca_certs"):  # which are opened only after the model's load
            if (path := getattr(args, name)) and not os.access(path, os.R_OK):
                raise refusal(f"--{name.replace('_', '-')} {path} is missing, or this user may not read it.")
        stock(args)
