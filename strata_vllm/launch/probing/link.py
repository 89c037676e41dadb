"""Times copies from pinned RAM to a card. A link's rating says little of a riser."""

import ctypes
import time

from strata_placement.sizes import MIB
from strata_vllm.device.cards import Card
from strata_vllm.launch.probing.cuda import Cuda

COPY_BYTES = 32 * MIB
SECONDS = 0.15  # an idle link must first leave its power-saving speed
_SM_KHZ, _SM_COUNT, _MEMORY_KHZ, _BUS_BITS = 13, 16, 36, 37


def measure_gbps(card: Card) -> float:
    cuda, size = Cuda(card), ctypes.c_size_t(COPY_BYTES)
    source, target = ctypes.c_void_p(), ctypes.c_void_p()
    with cuda.context() as stack:
        cuda.call("cuMemAllocHost_v2", ctypes.byref(source), size)
        stack.callback(cuda.call, "cuMemFreeHost", source)
        cuda.call("cuMemAlloc_v2", ctypes.byref(target), size)
        stack.callback(cuda.call, "cuMemFree_v2", target)
        times: list[float] = []
        while len(times) < 3 or sum(times) < SECONDS:
            start = time.perf_counter()
            cuda.call("cuMemcpyHtoD_v2", target, source, size)  # from pinned RAM, it returns when the copy is done
            times.append(time.perf_counter() - start)
    return COPY_BYTES / min(times) / 1e9


def read_figures(card: Card) -> tuple[int, int, int, int]:
    """Its SMs, their MHz, and its memory's bits and MHz."""
    sms, sm_khz, bus_bits, memory_khz = map(Cuda(card).attribute, (_SM_COUNT, _SM_KHZ, _BUS_BITS, _MEMORY_KHZ))
    return sms, sm_khz // 1000, bus_bits, memory_khz // 1000
