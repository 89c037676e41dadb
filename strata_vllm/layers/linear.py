"""Dense layers. Those that the file has quantized stay so."""

from collections import defaultdict
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearMethodBase, UnquantizedLinearMethod

from strata_kernels import reference
from strata_kernels.int8 import dense as int8_dense
from strata_kernels.int8 import sizes
from strata_kernels.matmul import dense
from strata_kernels.quants.decoders import grid_of
from strata_vllm.formats.gguf.weights import Weight
from strata_vllm.layers.floats import FLOAT_TYPES
from strata_vllm.models.common.gguf_model import GgufModel
from strata_vllm.models.common.scope import EMBEDDING

HEAD = "lm_head.weight"
MOST_SHORT_ROWS = 1024


def head_sources(gguf: GgufModel) -> dict[str, Weight]:
    name = HEAD if HEAD in gguf.dense else EMBEDDING
    return {name: gguf.dense[name]}


def _stack(parts: list[torch.Tensor], device: torch.device) -> torch.Tensor:
    """Joining them on the host first would take longer than reading them."""
    heights = [len(part) for part in parts]
    blocks = parts[0].new_empty(sum(heights), parts[0].shape[1], device=device)
    for rows, part in zip(blocks.split(heights), parts, strict=True):
        rows.copy_(part)
    return blocks


class PackedLinearMethod(LinearMethodBase):
    """vLLM stacks several projections in one layer, and each can have its own type. The loader calls `load`."""

    requires_device_loading = False

    def __init__(self, sources: dict[str, Weight], device: torch.device, padding: int = 0) -> None:
        """`padding` is columns of output beyond the sources' rows, which mean nothing."""
        self.sources = sources
        self._device, self._padding = device, padding
        self.parts: list[tuple[torch.Tensor, dense.PackedMatrix]] = []
        self.int8: defaultdict[dense.PackedMatrix, set[int]] = defaultdict(set)  # sizes at which that is faster
        self._input_order: torch.Tensor | None = None

    def create_weights(self, layer: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        layer.weight = torch.empty(0, 0)  # vLLM's layers look at its dtype and device; no parameter, as none is loaded

    def tie_weights(self, layer: torch.nn.Module, embed_tokens: torch.nn.Module) -> torch.nn.Module:
        return layer  # the head is read whole at every step, so it needs its own copy in VRAM

    def load(self) -> None:
        first = next(iter(self.sources.values()))
        parts = [part for weight in self.sources.values() for part in weight.read_blocks()]
        for qtype, alike in groupby(parts, key=lambda part: part[0]):
            blocks = _stack([blocks for _, blocks in alike], self._device)
            self.parts.append((blocks, dense.PackedMatrix(blocks.data_ptr(), qtype, len(blocks), first.shape[1])))
            grid_of(qtype, self._device)
        if (order := first.input_order) is not None:
            self._input_order = order.to(self._device)

    def apply(self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        x = dense.as_input(x)
        if (order := self._input_order) is not None:
            x = dense.reorder_columns(x, order) if x.is_cuda else x[:, order]
        if not x.is_cuda:
            outputs = [reference.linear(blocks, matrix.qtype, x) for blocks, matrix in self.parts]
            return (
                torch.cat([*outputs, x.new_zeros(len(x), self._padding)], dim=-1) + (0 if bias is None else bias)
            ).to(x.dtype)
        widths = [matrix.num_rows for _, matrix in self.parts]
        out = x.new_empty(len(x), sum(widths) + self._padding)
        size = sizes.class_of(len(x), sizes.DENSE_TOKENS)
        for (_, matrix), columns in zip(self.parts, out.split([*widths, self._padding], dim=1), strict=False):
            is_int8 = size is not None and size in self.int8[matrix] and int8_dense.can_fill(columns)
            (int8_dense.linear if is_int8 else dense.linear)(matrix, x, columns)
        return out if bias is None else out.add_(bias)


class FloatLinearMethod(UnquantizedLinearMethod):
    """For a short matrix and a few tokens, cuBLAS takes twice as long as a window."""

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        num_rows = len(layer.weight)
        suits = x.is_cuda and bias is None and len(x) <= dense.MAX_WINDOW_TOKENS and num_rows <= MOST_SHORT_ROWS
        if not (suits and (matrices := cut_matrices((layer, [num_rows])))):
            return super().apply(layer, x, bias)
        out = x.new_empty(len(x), num_rows)
        dense.window(matrices[0], dense.as_input(x), out)
        return out


def cut_matrices(*layers: tuple[Any, list[int]]) -> list[dense.PackedMatrix]:
    """Each loaded layer's first rows, cut to these heights. Empty unless a window can take them all."""
    matrices = []
    for layer, heights in layers:
        left = _matrices_of(layer)
        for height in heights:
            if not left or left[0].num_rows < height or left[0].address % 16 or left[0].num_columns % 8:
                return []
            matrices.append(taken := replace(left[0], num_rows=height))
            rest = replace(taken, address=taken.address + taken.num_bytes, num_rows=left[0].num_rows - height)
            left[:1] = [rest] * (rest.num_rows > 0)
    return matrices


def _matrices_of(layer: Any) -> list[dense.PackedMatrix]:
    if layer.params_dtype.itemsize != 2:  # tensor cores would round float32
        return []
    if isinstance(layer.quant_method, PackedLinearMethod):
        return [matrix for _, matrix in layer.quant_method.parts]
    return [dense.PackedMatrix(layer.weight.data_ptr(), FLOAT_TYPES[layer.weight.dtype], *layer.weight.shape)]
