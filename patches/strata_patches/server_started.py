"""Call a function once the API server accepts requests. vLLM's last hook comes before uvicorn's own last lines."""

import socket
from collections.abc import Callable
from typing import Any

from vllm.entrypoints.launchers.launcher import NoSignalServer

from strata_patches.replace import replace


def apply(on_started: Callable[[Any, socket.socket], None]) -> None:
    """`on_started` takes uvicorn's config and the socket."""

    @replace(NoSignalServer, "startup", expects=("sockets",))
    async def startup(stock: Any, self: NoSignalServer, sockets: list[socket.socket] | None = None) -> None:
        await stock(self, sockets)
        if self.started and sockets:
            on_started(self.config, sockets[0])
