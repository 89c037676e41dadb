"""With no GPU, compute Gated DeltaNet with a function of ours.

vLLM's version calls C++ kernels that only its CPU build has, and the layer offers no way to choose another.
"""

from collections.abc import Callable

import torch
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name

from strata_patches.replace import require


def apply(run_layer: Callable[..., None]) -> None:
    """Call before the first such layer is built, which is when vLLM registers the function as a torch op."""
    require(hasattr(gdn_attention, "cpu_gdn_attention_core"), "vLLM's CPU Gated DeltaNet")

    def core(
        mixed_qkv: torch.Tensor,
        b: torch.Tensor,
        a: torch.Tensor,
        core_attn_out: torch.Tensor,
        layer_name: LayerNameType,
    ) -> None:
        context = get_forward_context()
        if context.attn_metadata is not None:
            layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
            conv_states = gdn_attention._conv_buffer_view(layer)
            run_layer(layer, context.attn_metadata[layer.prefix], conv_states, (mixed_qkv, b, a), core_attn_out)

    gdn_attention.cpu_gdn_attention_core = core
