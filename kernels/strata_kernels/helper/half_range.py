"""Experts in float16, for a model whose values may need bfloat16's range.

The SwiGLU product is written as float32. Each pair's is then scaled into float16's range, and its routing weight takes
the scale, which the down projection passes through unchanged. A bias would not, but experts with biases have a
clamped product, which float16 holds as it is.
"""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl

from strata_kernels.experts.compute import ExpertPass, ExpertShape, Half
from strata_kernels.helper.dispatch import Batch

SCALED_PEAK = tl.constexpr(1024.0)


@triton.jit
def _rescale(middle: tl.tensor, wide: tl.tensor, ids: tl.tensor, weights: tl.tensor, WIDTH: tl.constexpr) -> None:
    pair, at = tl.program_id(0), tl.arange(0, triton.next_power_of_2(WIDTH))
    if tl.load(ids + pair) >= 0:
        row, weight = tl.load(wide + pair * WIDTH + at, at < WIDTH, other=0), tl.load(weights + pair)
        scale = tl.maximum(tl.max(tl.abs(row)) / SCALED_PEAK, 1e-30)
        tl.store(middle + pair * WIDTH + at, row / scale, at < WIDTH)
        tl.debug_barrier()
        tl.store(weights + pair, weight * scale)


class RescaledPass(ExpertPass):
    """To be run once: it changes the batch's weights. `wide` and `outputs` are float32, and `middle` is float16."""

    def __init__(
        self, shape: ExpertShape, batch: Batch, wide: torch.Tensor, middle: torch.Tensor, outputs: torch.Tensor
    ) -> None:
        super().__init__(shape, batch.x, batch.ids, batch.addresses, (middle, outputs))
        self._weights, self._wide, self._has_biases = batch.weights, wide, shape.has_biases
        assert shape.activation.limit or not shape.has_biases

    def _each_half(self) -> Iterator[Half]:
        gated, down = super()._each_half()
        if self._has_biases:
            yield gated
        else:
            yield gated._replace(out=self._wide)
            _rescale[(self.ids.numel(),)](down.x, self._wide, self.ids, self._weights, down.x.shape[1])
        yield down
