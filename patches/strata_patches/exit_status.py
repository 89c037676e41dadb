"""End the server with an error if its engine died. vLLM exits with 0, which systemd takes for a clean stop."""

from collections.abc import Callable
from typing import Any

from vllm.entrypoints.launchers.api_server import entry

from strata_patches.replace import replace


def apply(on_start: Callable[[], None], death: Callable[[], Exception]) -> None:
    @replace(entry, "serve_http", expects=("app",))
    async def serve_http(stock: Any, app: Any, *args: Any, **kwargs: Any) -> Any:
        on_start()
        engine = app.state.engine_client  # the state is deleted when the server ends
        closing = await stock(app, *args, **kwargs)
        if engine.errored and not engine.engine_core.resources.stop_requested:
            await closing
            raise death()
        return closing
