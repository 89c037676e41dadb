"""Threads that compute experts from RAM, on ggml's dot products."""

import ctypes
import os
import weakref
from collections.abc import Sequence

import numpy as np
import torch

from strata_kernels import ggml, native
from strata_kernels.experts import ExpertShape
from strata_kernels.native.structures import CpuBatch, CpuLayer, CpuMatrix
from strata_kernels.quant_types import QuantType

DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
_Q2_0_INPUT_BYTES = 72  # for 64 values


class CpuTeam:
    """One batch at a time. The calling thread is one of the team."""

    def __init__(self, shapes: Sequence[ExpertShape], num_experts: int, num_threads: int) -> None:
        self.num_threads = num_threads
        self._layers = (CpuLayer * len(shapes))(*map(_describe_layer, shapes))
        self.handle = native.library().strata_cpu_start(self._layers, num_experts, num_threads)
        weakref.finalize(self, native.library().strata_cpu_stop, self.handle).atexit = False

    def run(
        self, layer: int, addresses: np.ndarray, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        """The float32 weighted sum of each token's experts. `addresses` is int64 [3, experts]; all are contiguous."""
        out, ids, weights = torch.empty(x.shape, dtype=torch.float32, device="cpu"), ids.int(), weights.float()
        batch = CpuBatch(layer, *ids.shape, DTYPES[x.dtype], *(t.data_ptr() for t in (x, ids, weights, out)))
        if error := native.library().strata_cpu_run(self.handle, ctypes.byref(batch), addresses.ctypes.data):
            raise OSError(error, os.strerror(error))
        return out

    def read(self, memory: torch.Tensor) -> None:
        """Read and do nothing else, to measure RAM's bandwidth."""
        native.library().strata_cpu_read(self.handle, memory.data_ptr(), memory.nbytes)


def _describe_layer(shape: ExpertShape) -> CpuLayer:
    gate, up = _describe(shape.gate, shape.hidden), _describe(shape.up, shape.hidden)
    return CpuLayer(shape.hidden, shape.width, gate, up, _describe(shape.down, shape.width))


def _describe(qtype: QuantType, num_columns: int) -> CpuMatrix:
    if qtype.name == "Q2_0" and ggml.has_avx2():
        ours = (native.library().strata_q2_0_quantize, native.library().strata_q2_0_dot)
        quantize, dot = (ctypes.cast(function, ctypes.c_void_p) for function in ours)
        return CpuMatrix(quantize, dot, qtype.num_bytes(num_columns), num_columns // 64 * _Q2_0_INPUT_BYTES)
    quantize_address, dot_address, input_bytes = ggml.dot_product(qtype, num_columns)
    return CpuMatrix(quantize_address, dot_address, qtype.num_bytes(num_columns), input_bytes)
