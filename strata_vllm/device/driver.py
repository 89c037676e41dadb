"""The CUDA driver calls that torch lacks: virtual memory, pinning in place, and copies between bare addresses."""

import ctypes
import math
import time
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from vllm.utils.extensible_tensor import uint8_tensor_from_ptr
from vllm.utils.vmm_driver import CudaVmmDriver

from strata_kernels import native

_PORTABLE_AND_MAPPED, _READ_ONLY = 0x3, 0x8
_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_size_t
_OUT_OF_MEMORY, _NOT_READY = 2, 600
_SMALLEST_GRANULE = 2 << 20
_RETRY_SECONDS = (0.005, 0.05)


Copies = np.ndarray  # int64 [copies, 3]: the target's address, the source's, and the bytes


def list_copies(targets: Any, sources: Any, sizes: Any) -> Copies:
    """From arrays or numbers that broadcast together."""
    return np.stack(np.broadcast_arrays(targets, sources, sizes), axis=-1, dtype=np.int64).reshape(-1, 3)


class PinningRefused(RuntimeError):
    pass


class _VirtualMemory(CudaVmmDriver):
    def supports_gpudirect_rdma_with_vmm(self, device_index: int) -> bool:
        """No page is ever sent by RDMA. Under WSL2, RTX A-series cards claim it and then cannot map such pages."""
        return False

    def _check(self, result: int) -> None:
        if result in (_OUT_OF_MEMORY, _NOT_READY):  # WSL2's word for a full card
            raise torch.OutOfMemoryError(f"No VRAM is left for a page ({self.error_string(result)})")
        super()._check(result)


class Driver:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._vmm = _VirtualMemory()
        self.enter_thread()
        self.granule = math.lcm(_SMALLEST_GRANULE, self._vmm.granularity(device.index))
        self._cuda = ctypes.CDLL("libcuda.so.1")
        self._cuda.cuMemHostRegister_v2.argtypes = (_POINTER, _SIZE, ctypes.c_uint)
        self._cuda.cuMemHostGetDevicePointer_v2.argtypes = (_POINTER, _POINTER, ctypes.c_uint)

    def enter_thread(self) -> None:
        torch.cuda.set_device(self.device)
        self._vmm.ensure_context(self.device.index)

    def current(self) -> AbstractContextManager:
        """Makes this the current device for a while."""
        return torch.cuda.device(self.device)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def reserve(self, num_bytes: int) -> int:
        return self._vmm.reserve(num_bytes)

    def tensor_at(self, address: int, num_bytes: int) -> torch.Tensor:
        return uint8_tensor_from_ptr(address, num_bytes, self.device.index)

    def create_page(self, num_bytes: int) -> int:
        return self._vmm.create(num_bytes, self.device.index)

    def release_page(self, page: int) -> None:
        self._vmm.release(page)

    def map(self, address: int, num_bytes: int, page: int) -> None:
        """Under WSL2 a page gets its memory only now, so this too may run out. The address is then left unmapped."""
        self._vmm.map(address, num_bytes, page)
        for seconds in (*_RETRY_SECONDS, None):  # Windows may still be moving other programs' pages out
            try:
                return self._vmm.set_access(address, num_bytes, self.device.index)
            except torch.OutOfMemoryError:
                if seconds is None:
                    self.unmap(address, num_bytes)
                    raise
                time.sleep(seconds)

    def unmap(self, address: int, num_bytes: int) -> None:
        self._vmm.unmap(address, num_bytes)

    def pin(self, address: int, num_bytes: int, read_only: bool) -> int:
        """Lock host memory, and return the address at which kernels read it."""
        if error := self._cuda.cuMemHostRegister_v2(address, num_bytes, _PORTABLE_AND_MAPPED | _READ_ONLY * read_only):
            raise PinningRefused(self._vmm.error_string(error))
        mapped = _POINTER()
        self._check(self._cuda.cuMemHostGetDevicePointer_v2(ctypes.byref(mapped), address, 0))
        return mapped.value or 0

    def unpin(self, address: int) -> None:
        self._cuda.cuMemHostUnregister(_POINTER(address))

    def upload(self, copies: Copies) -> None:
        """Queue copies from the host on the current stream."""
        self._queue(self._cuda.cuMemcpyHtoDAsync_v2, copies)

    def download(self, copies: Copies) -> None:
        self._queue(self._cuda.cuMemcpyDtoHAsync_v2, copies)

    def move(self, copies: Copies) -> None:
        """Within the card."""
        self._queue(self._cuda.cuMemcpyDtoDAsync_v2, copies)

    def _queue(self, copy: Any, copies: Copies) -> None:
        copies, stream = np.ascontiguousarray(copies), torch.cuda.current_stream().cuda_stream
        self._check(native.library().strata_queue_copies(copy, copies.ctypes.data, len(copies), stream))

    def torch_bytes(self) -> int:
        return torch.cuda.memory_reserved(self.device)

    def peak_torch_bytes(self) -> int:
        """The most that torch has held since the last call."""
        peak = torch.cuda.max_memory_reserved(self.device)
        torch.cuda.reset_peak_memory_stats(self.device)
        return peak

    def peak_tensor_bytes(self) -> int:
        """The most that tensors have taken since `peak_torch_bytes` was last called."""
        return torch.cuda.max_memory_allocated(self.device)

    def release_torch_cache(self) -> None:
        torch.cuda.empty_cache()

    def limit_torch(self, num_bytes: int) -> None:
        """Beyond this, torch empties its cache and then raises OutOfMemoryError."""
        total = torch.cuda.get_device_properties(self.device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, max(num_bytes, 0) / total), self.device)

    def _check(self, error: int) -> None:
        if error:
            raise RuntimeError(f"CUDA driver error {error}: {self._vmm.error_string(error)}")
