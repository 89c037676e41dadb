"""Tell a KV connector when a request cannot get its blocks. vLLM tells it nothing of a waiting request that cannot."""

from typing import Any

from vllm.v1.core.kv_cache_manager import KVCacheManager

from strata_patches.replace import replace

_MARK = "strata_was_short"


def apply() -> None:
    @replace(KVCacheManager, "allocate_slots", expects=("request", "num_new_tokens"))
    def allocate_slots(stock: Any, self: KVCacheManager, *args: Any, **kwargs: Any) -> Any:
        blocks = stock(self, *args, **kwargs)
        if blocks is None:
            setattr(self, _MARK, True)
        return blocks


def was_short(manager: KVCacheManager) -> bool:
    """Since the last call."""
    return vars(manager).pop(_MARK, False)
