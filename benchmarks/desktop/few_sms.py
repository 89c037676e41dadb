"""Streams whose kernels run on part of the card. They belong to a CUDA green context of this process."""

import ctypes
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl

_SM_RESOURCE, _DEFAULT_STREAM, _NON_BLOCKING = 1, 1, 1
GAMING_SHARED_BYTES = 100 << 10  # in an SM


def hold_to(num_sms: int) -> None:
    """Every new stream of torch's gets the same SMs, and kernels that are sized by the card are told of those alone."""
    new_stream, properties = torch.cuda.Stream.__new__, torch.cuda.get_device_properties

    def new_green_stream(cls: type, device: Any = None, priority: int = 0, **existing: Any) -> torch.cuda.Stream:
        return new_stream(cls, device, **(existing or {"stream_ptr": _green_stream(num_sms, priority)}))

    class Properties:
        multi_processor_count, shared_memory_per_multiprocessor = num_sms, GAMING_SHARED_BYTES

        def __init__(self, device: Any = None) -> None:
            self._real = properties(device)

        def __getattr__(self, name: str) -> Any:
            return getattr(self._real, name)

    torch.cuda.Stream.__new__, torch.cuda.get_device_properties = staticmethod(new_green_stream), Properties


def count_sms() -> tuple[int, int]:
    """Those on which a kernel's programs run: on the current stream, and in a replayed graph."""
    ran_on, graph = torch.zeros(1 << 16, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    _note_sm[(len(ran_on),)](ran_on)
    launched = len(ran_on.unique())
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        _note_sm[(len(ran_on),)](ran_on)
    graph.replay()
    return launched, len(ran_on.unique())


@triton.jit
def _note_sm(ran_on: tl.tensor) -> None:
    sm = tl.inline_asm_elementwise("mov.u32 $0, %smid;", "=r", [], tl.int32, is_pure=False, pack=1)
    tl.store(ran_on + tl.program_id(0), sm)


def _green_stream(num_sms: int, priority: int) -> int | None:
    handle = ctypes.c_void_p()
    _call("cuGreenCtxStreamCreate", ctypes.byref(handle), _green_context(num_sms), _NON_BLOCKING, priority)
    return handle.value


@cache
def _green_context(num_sms: int) -> ctypes.c_void_p:
    """Hopper rounds the count up to a multiple of 8."""
    device = torch.zeros(1, device="cuda").device.index
    whole, part = ctypes.create_string_buffer(1024), ctypes.create_string_buffer(1024)
    description, context = ctypes.c_void_p(), ctypes.c_void_p()
    _call("cuDeviceGetDevResource", device, whole, _SM_RESOURCE)
    _call("cuDevSmResourceSplitByCount", part, ctypes.byref(ctypes.c_uint(1)), whole, None, 0, num_sms)
    _call("cuDevResourceGenerateDesc", ctypes.byref(description), part, 1)
    _call("cuGreenCtxCreate", ctypes.byref(context), description, device, _DEFAULT_STREAM)
    return context


def _call(name: str, *args: object) -> None:
    if status := getattr(ctypes.CDLL("libcuda.so.1"), name)(*args):
        raise RuntimeError(f"{name} returned {status}")
