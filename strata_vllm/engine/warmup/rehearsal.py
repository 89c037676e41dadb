"""Steps that launch none of Triton's kernels and skip repeated layers. They only find the kernels that are needed."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from torch import nn
from vllm.model_executor.models.utils import PPMissingLayer

from strata_vllm.engine.runtime import Runtime
from strata_vllm.engine.warmup.unlike_layers import skipping_repeats
from strata_vllm.layers.linear import PackedLinearMethod
from strata_vllm.layers.routed_experts import TieredExpertsMethod


@contextmanager
def rehearsing(runtime: Runtime) -> Iterator[None]:
    model, kv_config = runtime.stock.runner.get_model(), getattr(runtime.stock.runner, "kv_cache_config", None)
    groups = kv_config.kv_cache_groups if kv_config else ()
    parts = runtime.stock.config.compilation_config.static_forward_context
    kv_groups = {id(parts.get(name)): index for index, group in enumerate(groups) for name in group.layer_names}
    holders = [part for part in model.modules() if _has_experts(part)]
    shapes = {id(part): layer.shape for part, layer in zip(holders, runtime.weights.expert_layers, strict=False)}

    def describe(part: nn.Module) -> Hashable:
        method = getattr(part, "quant_method", None)
        sources = method.sources.values() if isinstance(method, PackedLinearMethod) else ()
        packed = tuple((tensor.qtype, tensor.shape) for weight in sources for tensor in weight.parts)
        floats = tuple((each.dtype, each.shape) for each in part.parameters(recurse=False))
        return packed, floats, shapes.get(id(part)), kv_groups.get(id(part))

    with runtime.compilers.rehearsing(), skipping_repeats(_layers_with_experts(model), describe):
        yield


def _has_experts(part: nn.Module) -> bool:
    return isinstance(getattr(part, "quant_method", None), TieredExpertsMethod)


def _layers_with_experts(model: nn.Module) -> list[nn.Module]:
    """None, unless the model is one list of such layers: a layer that is skipped gives the output of the one before."""
    for layers in model.modules():
        if isinstance(layers, nn.ModuleList) and any(map(_has_experts, layers.modules())):
            own = [layer for layer in layers if not isinstance(layer, PPMissingLayer)]
            return own if len(set(map(type, own))) == 1 else []
    return []
