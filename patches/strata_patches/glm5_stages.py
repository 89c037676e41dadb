"""Let GLM-5.3 run as several stages.

A layer leaves its last branch for the next layer to write to the residual streams, and vLLM passes neither on. So a
stage's last layer writes it, and the next stage starts from the streams, as the first starts from the embedding's.
"""

from typing import Any

import torch
from vllm.distributed import get_pp_group
from vllm.models.glm5next.common import model
from vllm.sequence import IntermediateTensors

from strata_patches.replace import replace


def apply() -> None:
    @replace(model.Glm5NextModel, "forward", expects=("input_ids", "positions", "intermediate_tensors"))
    def forward(
        stock: Any, self: Any, input_ids: Any, positions: Any, intermediate_tensors: Any, *rest: Any, **more: Any
    ) -> Any:
        arrived = None
        if intermediate_tensors is not None:
            arrived = IntermediateTensors({"hidden_states": intermediate_tensors["hidden_states"], "residual": None})
        if get_pp_group().is_last_rank:
            return stock(self, input_ids, positions, arrived, *rest, **more)
        with self._active_layers[-1].register_forward_hook(_write_last_branch):
            streams = stock(self, input_ids, positions, arrived, *rest, **more)["hidden_states"]
        return IntermediateTensors({"hidden_states": streams})

    model.Glm5NextForCausalLM.make_empty_intermediate_tensors = _empty_streams
    model.Glm5NextForConditionalGeneration.make_empty_intermediate_tensors = _empty_streams


def _write_last_branch(layer: Any, inputs: Any, outputs: tuple[torch.Tensor, ...]) -> tuple[Any, ...]:
    return layer.hc_post(*outputs), None, None, None


def _empty_streams(self: Any, batch_size: int, dtype: torch.dtype, device: torch.device) -> IntermediateTensors:
    config = self.model_config.hf_text_config
    streams = torch.zeros(batch_size, config.hc_mult, config.hidden_size, dtype=dtype, device=device)
    return IntermediateTensors({"hidden_states": streams})
