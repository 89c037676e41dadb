"""qwen4exp's n-gram table, left in its file. It can be 29 GB, of which a token needs 16 rows."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.models.qwen4_exp.nvidia.host_staged_embedding import Qwen4ExpPLEHostStagedEmbedding

from strata_kernels.formats import grid_of
from strata_kernels.row_reader import RowReader
from strata_vllm.loading.embedding import look_up_rows


class GgufNgramTable(Qwen4ExpPLEHostStagedEmbedding):
    """Before each step, vLLM hands over the rows' ids. They are read, still packed, into pinned memory."""

    def __init__(self, *args: Any, num_ngram_heads: int, max_total_tokens: int, **kwargs: Any) -> None:
        super().__init__(*args, num_ngram_heads=num_ngram_heads, max_total_tokens=max_total_tokens, **kwargs)
        self._planes.clear()  # the stock staging buffers, in VRAM and expanded
        weights = get_current_vllm_config().quant_config.weights
        table = weights.checkpoint.gguf.ngram_table
        self._qtype, self._num_heads, self._device = table.qtype, num_ngram_heads, weights.device
        row_bytes = table.qtype.num_bytes(self.embedding_dim)
        self._reader = RowReader(table.path, table.offset, table.shape[0], row_bytes)
        self._staged = weights.host.allocate(max_total_tokens * num_ngram_heads * row_bytes)
        grid_of(table.qtype, weights.device)

    def allocate_embedding_weight(self, num_embeddings: int, embedding_dim: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(0, 0, dtype=dtype)

    def _gather_host_rows(self, ids: torch.Tensor) -> None:
        self._reader.read(ids.flatten(), self._staged.data)

    def staged_rows(self, num_tokens: int) -> torch.Tensor:
        out = torch.empty(
            num_tokens * self._num_heads, self.embedding_dim, dtype=self.params_dtype, device=self._device
        )
        return look_up_rows(self._staged, self._qtype, None, out).view(num_tokens, -1)
