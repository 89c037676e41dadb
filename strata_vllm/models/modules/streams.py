"""Strata's kernels for mixed residual streams, as vLLM calls its own, which TileLang would compile with nvcc."""

from typing import Any

import torch

from strata_kernels.pooled.streams import STREAMS, Mixer, Pending, write, write_and_read

Tensors = tuple[torch.Tensor, ...]


def read(residual: torch.Tensor, *mixer: Any, **options: Any) -> Tensors:
    return write_then_read(None, residual, None, None, *mixer, **options)[1:]


def spread_and_read(x: torch.Tensor, *mixer: Any, **options: Any) -> Tensors:
    """Before the first layer, every stream is the embedding."""
    return write_then_read(None, x[:, None].expand(-1, STREAMS.value, -1), None, None, *mixer, **options)


def write_back(x: torch.Tensor, residual: torch.Tensor, writes: torch.Tensor, mixing: torch.Tensor) -> torch.Tensor:
    return write(residual, Pending(x, writes, mixing))


def write_then_read(
    x: Any,
    residual: torch.Tensor,
    post_layer_mix: Any,
    comb_res_mix: Any,
    fn: torch.Tensor,
    hc_scale: torch.Tensor,
    hc_base: torch.Tensor,
    rms_eps: float,
    hc_pre_eps: float,
    hc_sinkhorn_eps: float,
    hc_post_mult_value: float,
    sinkhorn_repeat: int,
    *,
    norm_weight: torch.Tensor,
    norm_eps: float,
    **tiles: Any,
) -> Tensors:
    assert (rms_eps, hc_pre_eps, hc_post_mult_value) == (norm_eps, hc_sinkhorn_eps, 2), "the kernels take no others"
    pending = None if x is None else Pending(x, post_layer_mix, comb_res_mix)
    return write_and_read(
        residual, pending, Mixer(fn, hc_scale, hc_base, rms_eps, hc_pre_eps, sinkhorn_repeat), norm_weight
    )


def join(residual: torch.Tensor, *mixer: Any) -> torch.Tensor:
    """After the last layer."""
    return write_and_read(residual, None, Mixer(*mixer), None)[-1]
