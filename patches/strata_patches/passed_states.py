"""Let a chunk run from inside a block past that block's end.

The block then keeps the state from which the chunk began. vLLM notes that, but one way into its prefix cache does not
look at the note, since its own chunks always stop at the block's end.
"""

from typing import Any

from vllm.v1.core.single_type_kv_cache_manager import MambaManager

from strata_patches.replace import replace


def apply() -> None:
    @replace(MambaManager, "_cache_partial_tail_block", expects=("request", "num_tokens"))
    def cache_tail(stock: Any, self: MambaManager, request: Any, num_tokens: int) -> Any:
        num_blocks, rest = divmod(num_tokens, self.block_size)
        was_passed = not rest and num_blocks - 1 in self._mid_block_states.get(request.request_id, ())
        return None if was_passed else stock(self, request, num_tokens)
