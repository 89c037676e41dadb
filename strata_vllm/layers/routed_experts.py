"""vLLM's routed experts, with no weights of its own."""

from functools import partial
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.models.utils import extract_layer_index

from strata_kernels.experts.compute import ExpertShape
from strata_kernels.experts.gating import CAPPED_SILU, GELU_TANH, SWIGLU, Activation
from strata_vllm.errors import StrataError
from strata_vllm.experts.host import HostExperts
from strata_vllm.experts.lanes.shared import SharedLane, add_shared
from strata_vllm.formats.gguf.experts import LayerExperts, run_starts
from strata_vllm.formats.gguf.header import DOWNLOAD_AGAIN
from strata_vllm.layers.floats import FLOAT_TYPES
from strata_vllm.layers.weights import ModelWeights

_SHARDS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}  # by vLLM's names for them


def activation_of(layer: RoutedExperts) -> Activation | None:
    """What vLLM's own kernels would compute, if Strata's can."""
    limit, slope, offset = float(layer.swiglu_limit or 0), layer.swiglu_alpha or 1.0, layer.swiglu_beta or 0.0
    return {
        "silu": Activation(limit=limit),
        "gelu_tanh": Activation(GELU_TANH),
        "swigluoai": Activation(limit=7.0, slope=1.702, offset=1.0),
        "swigluoai_uninterleave": Activation(limit=limit, slope=slope, offset=offset),
        "swiglustep": Activation(CAPPED_SILU, limit or 7.0),
    }.get(layer.activation.value)


class TieredExpertsMethod(FusedMoEMethodBase):
    requires_device_loading = False

    def __init__(self, moe: Any, weights: ModelWeights) -> None:
        super().__init__(moe)
        self._weights = weights
        self._index = -1
        self._activation, self._weighs_inputs = SWIGLU, False
        self._run_starts = [0]  # with several, the layers that hold them follow the one at `_index`
        self._missing: set[tuple[int, str]] = set()

    @property
    def topk_indices_dtype(self) -> torch.dtype:
        return torch.int32

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        return None

    def create_weights(
        self,
        layer: RoutedExperts,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        checkpoint, is_draft = self._weights.checkpoint, self._weights.is_loading_draft
        number = -1 if is_draft else extract_layer_index(layer.layer_name)
        self._activation = checkpoint.spec.activations[number]
        self._weighs_inputs = layer.apply_router_weight_on_input
        built = activation_of(layer), self.moe.has_bias, self._weighs_inputs and layer.top_k > 1
        if built != (self._activation, checkpoint.family.has_expert_biases, False) or hidden_size % 8:
            raise StrataError(
                f"vLLM builds {layer.layer_name} with other experts ({layer.activation.value}) than Strata expects of "
                "this architecture. Serve it without --plugin strata."
            )
        if checkpoint.gguf:
            return  # the loader calls `load`
        if checkpoint.quantized and (stored := checkpoint.quantized.experts.get((is_draft, max(number, 0)))):
            self._adopt(HostExperts.repacked(stored, self._activation))
            return  # the loader calls `load_repacked`
        if checkpoint.has_stacked_rows:
            layer.is_fused_checkpoint_transposed = False  # some classes expect that even of what transformers saves
        qtype = FLOAT_TYPES[params_dtype]
        shape = ExpertShape(
            hidden_size, intermediate_size_per_partition, qtype, qtype, qtype, activation=self._activation
        )
        experts = self._adopt(HostExperts(shape, num_experts))
        self._weights.hold(lambda: experts.allocate(self._weights.host))
        self._missing = {(expert, shard) for expert in range(num_experts) for shard in _SHARDS}
        for name in ("w13_weight", "w2_weight"):  # vLLM's loaders find their way to each expert through these
            stub = torch.nn.Parameter(torch.empty(0, dtype=params_dtype), requires_grad=False)
            stub.weight_loader = self._load_matrix
            layer.register_parameter(name, stub)

    def load(self, source: LayerExperts) -> None:
        size = self._weights.checkpoint.spec.num_experts
        self._run_starts = run_starts(source.gate.num_experts, size)
        for run in source.in_runs(size):
            experts = self._adopt(HostExperts.in_gguf(run, self._activation))
            self._weights.hold(partial(experts.hold, self._weights.host))

    def load_repacked(self) -> None:
        """vLLM's loaders bring a layer of floats."""
        if (experts := self._weights.expert_layers[self._index]).stored:
            self._weights.hold(partial(experts.hold, self._weights.host))

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        if self._missing:
            expert, shard = min(self._missing)
            raise StrataError(
                f"{self._weights.checkpoint.path} lacks {_SHARDS[shard]} of expert {expert} in {layer.layer_name}. "
                f"{DOWNLOAD_AGAIN}"
            )

    def apply(
        self, layer: RoutedExperts, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, **shared: Any
    ) -> torch.Tensor:
        if self._weighs_inputs:  # each token has one expert
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        return self.run(x.contiguous(), topk_ids.contiguous(), topk_weights.contiguous(), None)

    def run(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, shared: SharedLane | None) -> torch.Tensor:
        run = self._weights.run_experts
        assert run is not None
        if len(self._run_starts) == 1:
            return run(self._index, x, ids, weights, shared)
        size, total = self._weights.expert_layers[self._index].num_experts, torch.zeros_like(x, dtype=torch.float32)
        for number, first in enumerate(self._run_starts):
            own = torch.where(ids // size == number, ids - first, -1)  # -1 routes nowhere
            total += run(self._index + number, x, own, weights, None)
        return add_shared(total, shared).to(x.dtype)

    def _adopt(self, experts: HostExperts) -> HostExperts:
        if self._index < 0:
            self._index = len(self._weights.expert_layers)
        self._weights.expert_layers.append(experts)
        return experts

    def _load_matrix(
        self,
        param: torch.Tensor,
        loaded_weight: torch.Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool:
        experts, place = self._weights.expert_layers[self._index], (list(_SHARDS).index(shard_id), expert_id)
        if experts.matrices:
            experts.matrices[place[0]].blocks(expert_id).view(param.dtype).copy_(loaded_weight)
        elif loaded_weight.dtype == param.dtype:
            files = self._weights.checkpoint.files
            experts.paths[place], experts.offsets[place] = self._weights.file_views.locate(loaded_weight, files)
        self._missing.discard((expert_id, shard_id))
        return True
