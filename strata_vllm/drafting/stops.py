"""No draft may be a token that ends the reply.

Tokens after an accepted one would be accepted too, and the step that follows at once would leave no recurrent state
without them. The next turn would have nothing to continue from.
"""

from functools import lru_cache
from typing import Any

import torch
from vllm.utils.torch_utils import async_tensor_h2d

from strata_kernels.drafts.repeats import DROPPED
from strata_vllm.drafting.speculator import Speculator


class StoppingSpeculator(Speculator):
    @torch.inference_mode()
    def propose(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        stops, drafts = self.notes.stop_tokens, super().propose(*args, **kwargs)
        return without_stops(drafts, stops)


def without_stops(drafts: torch.Tensor, stops: frozenset[int]) -> torch.Tensor:
    if not stops or not drafts.numel():
        return drafts
    is_stop = (drafts[..., None] == _on_device(stops, drafts.device)).any(-1)
    return drafts.masked_fill(is_stop.cumsum(1) > 0, DROPPED)


@lru_cache(maxsize=16)
def _on_device(tokens: frozenset[int], device: torch.device) -> torch.Tensor:
    return async_tensor_h2d(list(tokens), device, torch.int64)
