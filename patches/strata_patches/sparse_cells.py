"""Have qwen4_exp's sparse attention keep its K and V in a store of ours.

vLLM has such a seam only for HiSparse, which refuses pipeline stages and takes the one KV connector. A layer is given
a stand-in for HiSparse's part. vLLM's own kernels still write the new rows, and attend to the picked ones.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from vllm.models.qwen4_exp.nvidia import qsa, qsa_hisparse
from vllm.models.qwen4_exp.nvidia.ops import qsa as qsa_ops
from vllm.v1.worker.gpu import attn_utils

from strata_patches.replace import replace, require, swapped

PAGE_ROWS = 16  # vLLM's kernels take rows in pages, of any size


class Store(Protocol):
    rows: torch.Tensor  # uint8 [whole pages of slots, bytes]

    def write(self, layer: int, rows: torch.Tensor, places: torch.Tensor) -> None: ...

    def locate(self, layer: int, picks: torch.Tensor, requests: torch.Tensor, tables: torch.Tensor) -> torch.Tensor: ...


def apply(layers: list[Any], store: Store, most_tokens: int) -> None:
    """The store numbers the layers as they are listed."""

    @replace(qsa_ops, "warmup_qsa_sparse_paged_attention", expects=("physical_indices",))
    def warm_up(stock: Any, *args: Any, physical_indices: bool = False, **kwargs: Any) -> Any:
        return stock(*args, physical_indices=True, **kwargs) if physical_indices else ()

    in_order = torch.arange(most_tokens, device=store.rows.device)
    for number, layer in enumerate(layers):
        require(isinstance(layer, qsa.Qwen4ExpQSAAttention) and layer.index_group is None, "qwen4_exp's attention")
        layer.index_group = stand_in = _StandIn(layer, number, store, in_order)
        layer.impl.forward = stand_in.attend


@contextmanager
def moving_caches(places: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """While vLLM makes its KV cache. These layers' blocks lie in these uint8 [blocks, bytes] instead."""
    stock = attn_utils.allocate_kv_cache

    def allocate(*args: Any, **kwargs: Any) -> dict[str, torch.Tensor]:
        caches = stock(*args, **kwargs)
        for name, place in places.items():
            require(caches[name][0].nbytes == place.shape[1], "the size of a block of sparse attention's index")
            caches[name] = place.view(caches[name].dtype).unflatten(1, caches[name].shape[1:])
        return caches

    with swapped(attn_utils, "allocate_kv_cache", allocate):
        yield


def _picks(indexer: Any, groups: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """For each row, the tokens of the groups that it picked and of its open group, and last how many they are."""
    picks = groups.new_empty(len(groups), indexer.output_width + 1)
    qsa_hisparse.expand_qsa_block_indices(
        groups, positions, indexer.compress_ratio, picks[:, :-1], valid_counts_out=picks[:, -1]
    )
    return picks


class _StandIn:
    """For HiSparse's group of layers, and for that group's cache. The layer calls the first four in this order."""

    def __init__(self, layer: Any, number: int, store: Store, in_order: torch.Tensor) -> None:
        self._number, self._store, self._in_order, self._impl = number, store, in_order, layer.impl
        self._dtype = layer.kv_cache_torch_dtype
        self._places = self._new_rows = in_order[:0]

    def prepare_for_batch(self, _: int, metadata: Any) -> None:
        self._places = metadata.slot_mapping

    def cache(self, _: int) -> "_StandIn":
        return self

    def write_target(self, num_tokens: int, num_places: int) -> tuple[torch.Tensor, torch.Tensor, int]:
        count, rows = min(num_tokens, num_places), self._store.rows
        self._places, self._new_rows = self._places[:count], rows.new_empty(count + -count % PAGE_ROWS, rows.shape[1])
        return self._as_pages(self._new_rows), self._in_order[:count], count

    def finish_kv_update(self) -> None:
        self._store.write(self._number, self._new_rows, self._places)
        self._new_rows = self._in_order[:0]

    def physical_kv_cache(self, _: int) -> torch.Tensor:
        return self._as_pages(self._store.rows)

    def attend(
        self, layer: Any, query: torch.Tensor, _: torch.Tensor, metadata: Any, output: torch.Tensor, *,
        token_to_req: torch.Tensor, output_gate: torch.Tensor, block_indices: torch.Tensor, positions: torch.Tensor,
        **unused: Any,
    ) -> torch.Tensor:  # fmt: skip
        """As in vLLM, the rows that decode come first, and get other tiles than a prompt's."""
        if not (num_tokens := metadata.num_actual_tokens):
            return output
        picks, tables = _picks(layer.indexer, block_indices[:num_tokens], positions[:num_tokens]), metadata.block_table
        slots = self._store.locate(self._number, picks, token_to_req, tables)
        counts = picks[:, -1].contiguous()  # as in the kernels that vLLM's warm-up compiles
        cache, num_decoded = self._impl.kv_view(self.physical_kv_cache(0)), metadata.num_decode_tokens
        for rows, is_prompt in ((slice(num_decoded), False), (slice(num_decoded, num_tokens), True)):
            self._impl.attend(
                layer, query[rows], cache, slots[rows], tables, token_to_req[rows], is_prompt, output[rows],
                output_gate[rows], valid_counts=counts[rows],
            )  # fmt: skip
        return output

    def _as_pages(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.view(self._dtype).unflatten(0, (-1, PAGE_ROWS))
