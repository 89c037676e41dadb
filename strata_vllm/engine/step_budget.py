"""How many tokens and new requests a step may have, so that the cards can back its blocks and still lend to it.

A worker's chunk holds for the blocks that it has been told of. A new request's recurrent state can take a GiB more.
"""

import sys
from collections.abc import Callable, Collection, Iterable, Sequence

from vllm.config import VllmConfig
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.kv_cache_interface import KVCacheConfig

from strata_placement.ledger import SMALLEST_CHUNK, Headroom


class StepBudget:
    def __init__(self, config: VllmConfig, kv_config: KVCacheConfig, mark_blocks: int = 0) -> None:
        """`mark_blocks` are for the copy of a prompt's state that any chunk may end with."""
        self.headroom: Sequence[Headroom] = ()  # by stage
        self._blocks: set[int] = set()  # that have memory, or may get it back without notice
        self._all_blocks = range(kv_config.num_blocks)
        self.weigh_by(len)
        self._chunk_blocks, self._arrival_blocks = mark_blocks, 0  # for each prompt in a step, and more for a new one
        self._token_blocks = 0.0
        for group in kv_config.kv_cache_groups:
            if isinstance(state := group.manager_config.params, MambaManager.Params):
                self._chunk_blocks += 1 + state.num_prefill_checkpoint_blocks
                self._arrival_blocks += state.num_speculative_blocks
            else:
                self._arrival_blocks += 1
                if group.max_allocated_blocks_per_request(config) > 1:  # a ring keeps its one block
                    self._token_blocks += 1 / group.block_size

    @property
    def chunk(self) -> int:
        return min((stage.chunk for stage in self.headroom), default=sys.maxsize)

    def weigh_by(self, weigh: Callable[[Collection[int]], float]) -> None:
        """It gives the room that some blocks take on a card, in blocks. Those whose KV is in RAM take less."""
        self._weigh, self._capacity = weigh, weigh(self._all_blocks)

    def use(self, blocks: Iterable[int]) -> None:
        self._blocks.update(blocks)

    def keep_only(self, blocks: Iterable[int]) -> None:
        self._blocks = set(blocks)

    def allow(self, largest: int, running: Sequence[int], waiting: Iterable[int]) -> tuple[int, int]:
        """The step's tokens, and how many waiting requests may join. Prompts are given by the tokens left of them.

        Each chunk streams the experts again, so no request joins a prompt whose chunk it would shorten.
        """
        chunk = min(largest, self.chunk)
        num_wanted, num_joining = sum(running), 0
        for num_tokens in waiting:
            fitting = self._tokens(len(running), num_joining + 1)
            if (running or num_joining) and fitting < min(chunk, num_wanted + num_tokens):
                break
            num_wanted, num_joining = num_wanted + num_tokens, num_joining + 1
        if chunk < num_wanted <= min(largest, self._tokens(len(running), num_joining, keeps_reserve=True)):
            chunk = num_wanted  # refilling every slot costs less than one more chunk
        return min(chunk, self._tokens(len(running), num_joining)), num_joining

    def _tokens(self, num_running: int, num_joining: int, keeps_reserve: bool = False) -> int:
        added = (num_running + num_joining) * self._chunk_blocks + num_joining * self._arrival_blocks
        held = self._weigh(self._blocks) + added
        stages = [each.without_reserve() for each in self.headroom] if keeps_reserve else self.headroom
        # Blocks cannot pass the capacity, so either bound will do.
        each = (max(stage.tokens(held, self._token_blocks), stage.tokens(self._capacity)) for stage in stages)
        return max(0 if keeps_reserve else SMALLEST_CHUNK, min(each, default=sys.maxsize))
