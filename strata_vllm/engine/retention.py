"""How much of vLLM's prefix cache to keep. Left alone, it would grow until finished chats had all the slots."""

import time
from collections import deque

from vllm.v1.core.block_pool import BlockPool

KEPT_CONVERSATIONS, KEPT_SECONDS = 2, 600.0


class Retention:
    """Idle blocks are kept up to the size of the two largest conversations of the last ten minutes."""

    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool
        self._recent: deque[tuple[float, int]] = deque(maxlen=4096)  # when each ended, and its blocks
        self._trimmed_at = time.monotonic()

    def record(self, num_blocks: int) -> None:
        self._recent.append((time.monotonic(), num_blocks))

    def is_due(self, is_idle: bool) -> bool:
        """Trimming walks every block, so a busy server does it once a second at most."""
        has_news = bool(self._recent) and self._recent[-1][0] >= self._trimmed_at
        return time.monotonic() - self._trimmed_at >= ((0 if is_idle else 1) if has_news else 10)

    def trim(self) -> list[int]:
        """Forget the least recently used idle blocks. Returns the blocks that still hold something."""
        self._trimmed_at = time.monotonic()
        sizes = sorted((size for at, size in self._recent if self._trimmed_at - at < KEPT_SECONDS), reverse=True)
        cached = [block for block in self._pool.free_block_queue.get_all_free_blocks() if block.block_hash is not None]
        excess = cached[: max(0, len(cached) - sum(sizes[:KEPT_CONVERSATIONS]))]
        # Taking and freeing them again puts them first in line, so that use stays on few pages.
        self._pool.touch(excess)
        self._pool.evict_blocks({block.block_id for block in excess})
        self._pool.free_blocks(excess)
        return [block.block_id for block in self._pool.blocks if block.ref_cnt or block.block_hash is not None]
