"""Threads that compute experts from RAM."""

import ctypes
import os
import time
import weakref
from collections.abc import Sequence

import numpy as np
import torch

from strata_kernels import native
from strata_kernels.experts.compute import ExpertShape
from strata_kernels.host import dot_products
from strata_kernels.host.dot_products import Kernels
from strata_kernels.native.structures import CpuBatch, CpuLayer

DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}


class CpuTeam:
    """One batch at a time. The calling thread is one of the team."""

    def __init__(
        self, shapes: Sequence[ExpertShape], num_experts: int, num_threads: int, kernels: Kernels | None = None
    ) -> None:
        self.num_threads, kernels = num_threads, kernels or dot_products.default_kernels()
        self._layers = (CpuLayer * len(shapes))(*(_describe_layer(shape, kernels) for shape in shapes))
        self.handle = native.library().strata_cpu_start(self._layers, num_experts, num_threads)
        weakref.finalize(self, native.library().strata_cpu_stop, self.handle).atexit = False

    def run(
        self,
        layer: int,
        addresses: np.ndarray,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The float32 weighted sum of each token's experts. `addresses` is int64 [3, experts]; all are contiguous."""
        return self.run_timed(layer, addresses, x, ids, weights, out)[0]

    def run_timed(
        self,
        layer: int,
        addresses: np.ndarray,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        out: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, float]:
        """Also the seconds spent in C. That is all that a step pays, and Python's part can be as long."""
        out = torch.empty(x.shape, dtype=torch.float32, device="cpu") if out is None else out
        ids, weights = ids.int(), weights.float()
        batch = CpuBatch(layer, *ids.shape, DTYPES[x.dtype], *(t.data_ptr() for t in (x, ids, weights, out)))
        run, arguments = native.library().strata_cpu_run, (self.handle, ctypes.byref(batch), addresses.ctypes.data)
        start = time.perf_counter()
        if error := run(*arguments):
            raise OSError(error, os.strerror(error))
        return out, time.perf_counter() - start

    def allow(self, num_threads: int) -> None:
        """Put the threads beyond this many to sleep, and leave their cores to another team."""
        native.library().strata_cpu_allow(self.handle, num_threads)

    def read(self, memory: torch.Tensor) -> None:
        """Read and do nothing else, to measure RAM's bandwidth."""
        native.library().strata_cpu_read(self.handle, memory.data_ptr(), memory.nbytes)


def _describe_layer(shape: ExpertShape, kernels: Kernels) -> CpuLayer:
    matrices = (shape.gate, shape.hidden), (shape.up, shape.hidden), (shape.down, shape.width)
    described = (dot_products.describe(*each, kernels) for each in matrices)
    return CpuLayer(shape.hidden, shape.width, *described, shape.has_factors, shape.has_biases, shape.activation)
