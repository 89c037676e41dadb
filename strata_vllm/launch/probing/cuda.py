"""One card, through the CUDA driver alone."""

import ctypes
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from strata_vllm.device.cards import Card


class CudaError(RuntimeError):
    """The message is the cause."""


def open_driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")


class Cuda:
    def __init__(self, card: Card) -> None:
        try:
            self.library = open_driver()
        except OSError as error:
            raise CudaError(str(error)) from error
        self.call("cuInit", 0)
        self._device = self._find_device(card)

    def call(self, name: str, *arguments: Any) -> None:
        if code := getattr(self.library, name)(*arguments):
            raise CudaError(f"{name} gave CUDA error {code}")

    def attribute(self, number: int) -> int:
        """`number` is of CUdevice_attribute."""
        value = ctypes.c_int()
        self.call("cuDeviceGetAttribute", ctypes.byref(value), number, self._device)
        return value.value

    @contextmanager
    def context(self) -> Iterator[ExitStack]:
        """What is put on the stack is undone while the context is still there."""
        context = ctypes.c_void_p()
        with ExitStack() as stack:
            self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), self._device)
            stack.callback(self.call, "cuDevicePrimaryCtxRelease_v2", self._device)
            self.call("cuCtxPushCurrent_v2", context)
            stack.callback(self.call, "cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))
            yield stack

    def _find_device(self, card: Card) -> ctypes.c_int:
        """By UUID: CUDA and NVML number the cards differently."""
        count, device, uuid = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
        self.call("cuDeviceGetCount", ctypes.byref(count))
        for ordinal in range(count.value):
            self.call("cuDeviceGet", ctypes.byref(device), ordinal)
            self.call("cuDeviceGetUuid_v2", uuid, device)
            if uuid.raw.hex() == card.uuid.removeprefix("GPU-").replace("-", "").lower():
                return device
        raise CudaError("CUDA does not list it")
