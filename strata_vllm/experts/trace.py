"""A record of routing, for trying eviction policies offline.

Little-endian: "STRT"; four u32 (version, layers, experts per layer, top_k); then for each step a u32 count of tokens,
and u16 expert ids as [tokens, layers, top_k].
"""

import struct
from pathlib import Path

import numpy as np
import torch
from vllm.logger import init_logger

from strata_vllm.device.host_memory import HostMemory
from strata_vllm.errors import StrataError
from strata_vllm.system.private_files import open_private

logger = init_logger(f"vllm.{__name__}")

VERSION = 1
_HEADER, _MAGIC = struct.Struct("<4s4I"), b"STRT"


class TraceWriter:
    def __init__(self, path: Path, host: HostMemory, geometry: tuple[int, int], top_k: int, max_tokens: int) -> None:
        try:
            self._file = open_private(path, "xb", buffering=0)
            self._file.write(_HEADER.pack(_MAGIC, VERSION, *geometry, top_k))
        except OSError as error:
            raise StrataError(f"--strata-trace {path} cannot be made: {error.strerror}. Name another file.") from error
        memory = host.allocate(4 * geometry[0] * max_tokens * top_k)
        self._ids = memory.data.view(torch.int32).view(geometry[0], max_tokens, top_k)

    def record(self, layer: int, ids: torch.Tensor) -> None:
        """Capturable."""
        self._ids[layer, : len(ids)].copy_(ids, non_blocking=True)

    def write_step(self, num_tokens: int) -> None:
        """Needs an idle device."""
        if self._file.closed:
            return
        ids = self._ids[:, :num_tokens].numpy().transpose(1, 0, 2)
        ids = ids[ids[:, 0, 0] >= 0].astype("<u2")  # a dropped draft is routed nowhere
        try:
            self._file.write(struct.pack("<I", len(ids)) + ids.tobytes())
        except OSError as error:
            logger.warning("The trace ends here: %s cannot be written (%s).", self._file.name, error.strerror)
            self._file.close()


def read_trace(path: Path) -> tuple[np.ndarray, int]:
    """Expert ids as [tokens, layers, top_k], and the experts in a layer. A last step that was cut short is left out."""
    data = path.read_bytes()
    if len(data) < _HEADER.size or _HEADER.unpack_from(data)[:2] != (_MAGIC, VERSION):
        raise StrataError(f"{path} is not a routing trace of version {VERSION}. Record one with --strata-trace.")
    _, _, num_layers, num_experts, top_k = _HEADER.unpack_from(data)
    steps, at = [], _HEADER.size
    while at + 4 < len(data):
        end = at + 4 + 2 * struct.unpack_from("<I", data, at)[0] * num_layers * top_k
        if end <= len(data):
            steps.append(np.frombuffer(data[at + 4 : end], "<u2"))
        at = end
    if not steps or not num_layers * top_k or max(step.max(initial=0) for step in steps) >= num_experts:
        raise StrataError(f"{path} holds no valid steps. Send the server some requests while it records.")
    return np.concatenate(steps).reshape(-1, num_layers, top_k).astype(np.int64), num_experts
