"""The machine's GPUs, as NVML sees them. Nothing here starts CUDA."""

import os
from dataclasses import dataclass
from typing import Any

import pynvml

WERE_ALL_HIDDEN = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")  # by the user, and not by the CPU's platform


@dataclass(frozen=True)
class Card:
    index: int  # as in nvidia-smi
    uuid: str
    name: str
    capability: tuple[int, int]
    total_bytes: int
    entry: int | None = None  # its place in --strata-gpus, if that makes several cards of this GPU

    def __str__(self) -> str:
        return f"GPU {self.index}{'' if self.entry is None else f' entry {self.entry}'} ({self.name})"

    @property
    def label(self) -> str:
        """In metrics."""
        return str(self.index) if self.entry is None else f"{self.index}/{self.entry}"

    def free_bytes(self) -> int:
        return pynvml.nvmlDeviceGetMemoryInfo(self._handle()).free

    def process_bytes(self, pid: int) -> int | None:
        """None where NVML cannot tell: on WSL2, and in containers that number their own processes."""
        try:
            processes = pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle())
        except pynvml.NVMLError:
            return None
        return next((process.usedGpuMemory for process in processes if process.pid == pid), None)

    def _handle(self) -> Any:
        return pynvml.nvmlDeviceGetHandleByUUID(self.uuid)


def list_cards() -> list[Card]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    return [
        Card(
            index,
            pynvml.nvmlDeviceGetUUID(handle),
            pynvml.nvmlDeviceGetName(handle),
            tuple(pynvml.nvmlDeviceGetCudaComputeCapability(handle)),
            pynvml.nvmlDeviceGetMemoryInfo(handle).total,
        )
        for index, handle in enumerate(handles)
    ]


def is_named(card: Card, name: str) -> bool:
    """By index, or by the start of a UUID."""
    return card.index == int(name) if name.isdecimal() else bool(name) and card.uuid.lower().startswith(name.lower())


def visible_cards() -> list[Card]:
    cards, visible = list_cards(), os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return cards
    return [card for name in visible.split(",") for card in cards if is_named(card, name.strip())]
