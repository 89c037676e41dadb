"""Buffers that vLLM's models size for the largest chunk and keep for ever, backed only as far as a step reaches."""

from collections.abc import Iterator

import torch

from strata_vllm.memory.driver import Driver
from strata_vllm.memory.pages import PagedRange

_ATTRIBUTES = ("topk_indices_buffer", "_mtp_hidden_buffer")


class TokenBuffer:
    def __init__(self, driver: Driver, tensor: torch.Tensor) -> None:
        """Moves `tensor` in place, so every module that shares it follows. Its contents are lost."""
        self.row_bytes = tensor[0].nbytes
        self.range = PagedRange(driver, tensor.nbytes, driver.granule, forgiving=True)
        tensor.data = self.range.tensor.view(tensor.dtype).view(tensor.shape)

    def pages_for(self, num_tokens: int) -> set[int]:
        return self.range.first_pages(min(num_tokens * self.row_bytes, len(self.range.tensor)))


def adopt_token_buffers(driver: Driver, model: torch.nn.Module) -> list[TokenBuffer]:
    tensors = {id(tensor): tensor for module in model.modules() for tensor in _buffers_of(module)}
    return [TokenBuffer(driver, tensor) for tensor in tensors.values() if tensor.nbytes > 2 * driver.granule]


def _buffers_of(module: torch.nn.Module) -> Iterator[torch.Tensor]:
    yield from (tensor for name in _ATTRIBUTES if (tensor := getattr(module, name, None)) is not None)
    yield from (on_device for on_device, _ in getattr(module, "_planes", {}).values())  # staged n-gram rows
