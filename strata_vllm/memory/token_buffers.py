"""Buffers that vLLM sizes for its largest prompt chunk and keeps for ever, backed only as far as a step reaches."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from vllm.v1.worker.workspace import current_workspace_manager, is_workspace_manager_initialized

from strata_vllm.device.driver import Driver
from strata_vllm.device.pages import PagedRange

_ATTRIBUTES = ("topk_indices_buffer", "_mtp_hidden_buffer")
PAGE_TOKENS = 512  # each page that moves costs a prompt several driver calls, whatever its size
STANDING_REQUESTS = 2  # that a step with a prompt can have, and move no pages


class TokenBuffer:
    """With no `row_bytes`, a prompt that has a loan needs all of it, and other steps only its `standing_bytes`."""

    def __init__(self, driver: Driver, tensor: torch.Tensor, row_bytes: int, standing_bytes: int = 0) -> None:
        """Moves `tensor` in place, so every module that shares it follows. Its contents are lost."""
        self.row_bytes, self._standing_bytes = row_bytes, standing_bytes
        page_bytes = max(1, PAGE_TOKENS * row_bytes // driver.granule) * driver.granule
        self.range = PagedRange(driver, tensor.nbytes, page_bytes, forgiving=True)
        tensor.data = self.range.tensor.view(tensor.dtype).view(tensor.shape)

    def pages_for(self, num_tokens: int, has_prompt: bool) -> set[int]:
        size = len(self.range.tensor)
        needed = num_tokens * self.row_bytes or (size if has_prompt else self._standing_bytes)
        return self.range.first_pages(min(needed, size))


def adopt_token_buffers(
    driver: Driver, model: torch.nn.Module, speculator: Any, inputs: Iterable[torch.Tensor], max_num_seqs: int
) -> list[TokenBuffer]:
    """Call after vLLM's profiling run, which sizes its workspace, and before any graph is captured.

    `inputs` receive the hidden states of the stage before.
    """
    modules = [*model.modules(), *(speculator.model.modules() if speculator else ())]
    buffers = [*(tensor for module in modules for tensor in _buffers_of(module)), *inputs]
    by_token = {id(tensor): tensor for tensor in buffers + ([speculator.hidden_states] if speculator else [])}
    found = [(tensor, tensor[0].nbytes, 0) for tensor in by_token.values()]
    saves_states = any(getattr(module, "_exports_checkpoints", False) for module in model.modules())
    if saves_states and is_workspace_manager_initialized():  # vLLM's CPU worker has none
        # Gated DeltaNet is the workspace's only user: prompts' saved states pass through it, a row a request.
        workspaces = (tensor for tensor in current_workspace_manager()._current_workspaces if tensor is not None)
        found += [(tensor, 0, -(-tensor.nbytes // max_num_seqs) * STANDING_REQUESTS) for tensor in workspaces]
    return [TokenBuffer(driver, tensor, *sizes) for tensor, *sizes in found if tensor.nbytes > 2 * driver.granule]


def _buffers_of(module: torch.nn.Module) -> Iterator[torch.Tensor]:
    yield from (tensor for name in _ATTRIBUTES if (tensor := getattr(module, name, None)) is not None)
    yield from (on_device for on_device, _ in getattr(module, "_planes", {}).values())  # fetched n-gram rows
