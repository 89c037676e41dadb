"""The last line of a start."""

import socket
import time
from typing import Any

import psutil
from vllm.logger import init_logger

from strata_vllm.monitoring import exposition
from strata_vllm.spec import metrics

logger = init_logger(f"vllm.{__name__}")


def announce(server_config: Any, listener: socket.socket) -> None:
    model = server_config.app.state.engine_client.model_config
    slots = [int(sample.value) for sample in exposition.read_samples() if sample.metric == metrics.SLOTS.name]
    logger.info(
        "Strata is ready at %s after %.0f s: model %r, a context of %s tokens, %s.",
        url_of(listener, server_config.is_ssl), time.time() - psutil.Process().create_time(), model.served_model_name,
        f"{model.max_model_len:,}", f"{sum(slots):,} expert slots in VRAM" if slots else "no GPU",
    )  # fmt: skip


def url_of(listener: socket.socket, is_ssl: bool) -> str:
    if listener.family == socket.AF_UNIX:
        return f"unix:{listener.getsockname()}"
    host, port = listener.getsockname()[:2]
    return f"{'https' if is_ssl else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
