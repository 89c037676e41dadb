"""A worker's side: it carries the scheduler's moves out."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from operator import getitem
from typing import Any

import torch
from vllm.model_executor.layers.mamba.mamba_utils import get_conv_copy_spec, is_conv_state_dim_first

from strata_vllm.conversations.turns.block_bytes import parts_by_group
from strata_vllm.conversations.turns.moves import TIERS, Account, Copy, Moves, Settling, Swap
from strata_vllm.conversations.turns.ram_slots import RamSlots
from strata_vllm.memory.ram_kv.part import RamPart
from strata_vllm.memory.ram_kv.store import RamKv, copy_in_order
from strata_vllm.spec import metrics
from strata_vllm.spec.metrics import Sample


class Mover:
    """Make it once the KV cache exists. The host never touches the RAM, so the stream's order is all that is needed."""

    def __init__(self, runner: Any, ram_kv: RamKv | None = None) -> None:
        self._ram_kv = ram_kv
        self._runner, self._config, self._account = runner, runner.kv_cache_config, Account()
        self.block_bytes: int = self._config.kv_cache_tensors[0].size // self._config.num_blocks
        self.ram = RamSlots([])

    def before_pages_move(self, moves: Moves) -> None:
        self._account = moves.account
        if moves.settlings or moves.parked:
            with torch.inference_mode():
                for settling in moves.settlings:
                    self._settle(settling)
                for in_vram, in_ram in self._pairs(moves.parked, _to_read):
                    copy_in_order(in_ram, in_vram, self._runner.device)

    def before_step(self, moves: Moves) -> None:
        if moves.fetched or moves.from_marks:
            with torch.inference_mode():
                for in_vram, in_ram in self._pairs(moves.fetched, getitem):
                    copy_in_order(in_vram, in_ram, self._runner.device)
                self._copy(moves.from_marks)

    def after_step(self, moves: Moves) -> None:
        """After its sampling, since only then has the draft's layer its KV."""
        if moves.to_marks:
            with torch.inference_mode():
                self._copy(moves.to_marks)

    def copy(self, copies: Sequence[Copy]) -> None:
        with torch.inference_mode():
            self._copy(copies)

    def samples(self, is_first_stage: bool) -> Iterator[Sample]:
        account = self._account
        if is_first_stage:
            for tier, hits, tokens in zip(TIERS, account.hits, account.tokens, strict=True):
                yield metrics.HITS.sample(hits, tier=tier)
                yield metrics.HIT_TOKENS.sample(tokens, tier=tier)
            yield metrics.PARKED_EVICTIONS.sample(account.num_evicted)
        yield metrics.PARKED.sample(account.slots_used * self.block_bytes, part="used")
        yield metrics.PARKED.sample((len(self.ram) - account.slots_used) * self.block_bytes, part="free")

    @cached_property
    def _parts(self) -> list[Sequence[torch.Tensor | RamPart]]:
        runner, kv = self._runner, self._ram_kv
        layout = runner.cache_config.get_resolved_kv_cache_layout()
        parts: list[Sequence[torch.Tensor | RamPart]] = [*parts_by_group(self._config, runner.kv_caches[0], layout)]
        if kv and kv.parts:
            parts[kv.shape.group] = [kv.pages.index, *kv.parts.values()]
        return parts

    def _copy(self, copies: Sequence[Copy]) -> None:
        for group, source, block in copies:
            for part in self._parts[group]:
                copy_in_order(part[block], _to_read(part, source), self._runner.device)

    def _pairs(
        self, swaps: Sequence[Swap], block_of: Callable[..., torch.Tensor]
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for group, block, slot in swaps:
            room, first = self.ram[slot], 0
            for part in self._parts[group]:
                piece = block_of(part, block)
                yield piece, room[first : first + piece.numel()].view(piece.shape)
                first += piece.numel()

    def _settle(self, settling: Settling) -> None:
        """A convolution has the whole window's inputs in the first block. Other states have a block for each token."""
        runner, (group, source, block, offset) = self._runner, settling
        layers = runner.vllm_config.compilation_config.static_forward_context
        for name, spec in self._config.kv_cache_groups[group].kv_cache_specs.items():
            kinds = runner.model_state._mamba_state_copy_funcs[spec.mamba_type]
            for state, kind in zip(layers[name].kv_cache, kinds, strict=False):
                if kind is get_conv_copy_spec:
                    inputs = state[block].T if is_conv_state_dim_first() else state[block]
                    inputs[:-offset] = inputs[offset:].clone()
                else:
                    state[block] = state[source]


def _to_read(part: torch.Tensor | RamPart, block: int) -> torch.Tensor:
    """So a paged block keeps its cells on the card."""
    return part.to_read(block) if isinstance(part, RamPart) else part[block]
