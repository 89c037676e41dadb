"""Two cards, as NVML and the CUDA driver would show them."""

import uuid

import pynvml

from strata_vllm.device import cards
from strata_vllm.launch.probing import host_speeds, link

CARDS = [
    cards.Card(0, f"GPU-{uuid.UUID(int=1)}", "NVIDIA GeForce RTX 2080 Ti", (7, 5), 11264 << 20),
    cards.Card(1, f"GPU-{uuid.UUID(int=2)}", "NVIDIA GeForce RTX 4090", (8, 9), 24564 << 20),
]
# Cores, bus bits, SM and memory MHz, and the GB/s of copies.
FIGURES = {CARDS[0].uuid: (4352, 352, 1545, 7000, 1.6), CARDS[1].uuid: (16384, 384, 2520, 10501, 25.0)}


class Cuda:
    """It numbers the cards in reverse, and its copies take time on a clock of its own."""

    def __init__(self):
        self.now, self.calls, self.opened, self.failing = 0.0, [], [], None
        self.pinned, self.pinning_limit = {}, 1 << 40

    def perf_counter(self):
        return self.now

    def __getattr__(self, name):
        def call(*args):
            self.calls.append(name)
            if name == "cuDeviceGetCount":
                args[0]._obj.value = len(CARDS)
            elif name == "cuDeviceGet":
                args[0]._obj.value = len(CARDS) - 1 - args[1]
            elif name == "cuDeviceGetUuid_v2":
                args[0].raw = uuid.UUID(CARDS[args[1].value].uuid[4:]).bytes
            elif name == "cuDevicePrimaryCtxRetain":
                self.opened.append(args[1].value)
            elif name == "cuMemcpyHtoD_v2":
                self.now += args[2].value / FIGURES[CARDS[self.opened[-1]].uuid][4] / 1e9
            elif name == "cuDeviceGetAttribute":
                args[0]._obj.value = 1
            elif name == "cuMemHostRegister_v2":
                if sum(self.pinned.values()) + args[1].value > self.pinning_limit:
                    return 2
                self.pinned[args[0].value] = args[1].value
            elif name == "cuMemHostUnregister":
                del self.pinned[args[0].value]
            return 2 if name == self.failing else 0

        return call


def pretend_cards(monkeypatch, tmp_path):
    cuda = Cuda()
    for name, answer in {
        "HandleByUUID": FIGURES.get,
        "NumGpuCores": lambda figures: figures[0],
        "MemoryBusWidth": lambda figures: figures[1],
        "MaxClockInfo": lambda figures, clock: figures[2 if clock == pynvml.NVML_CLOCK_SM else 3],
        "MaxPcieLinkGeneration": lambda figures: 3,
        "CurrPcieLinkWidth": lambda figures: 4,
    }.items():
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", answer)
    monkeypatch.setattr(cards, "list_cards", lambda: CARDS)
    monkeypatch.setattr(cards.Card, "free_bytes", lambda card: card.total_bytes - (400 << 20))
    monkeypatch.setattr("strata_vllm.launch.probing.cuda.open_driver", lambda: cuda)
    monkeypatch.setattr(link, "time", cuda)
    monkeypatch.setattr(host_speeds, "RAM_BYTES", 16 << 20)
    monkeypatch.setattr(host_speeds, "DISK_READS", 2)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    return cuda
