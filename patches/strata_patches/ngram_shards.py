"""Tell qwen4_exp's n-gram table, left in its safetensors, which file each of its shards is in.

vLLM opens that file again by its name, which may by then be another's.
"""

from collections.abc import Callable
from typing import Any

from vllm.models.qwen4_exp.nvidia import ngram_embedding

from strata_patches.replace import replace

Locate = Callable[[int], tuple[str, int]]  # from an address to a path that opens its file, and the offset there
_locators: list[Locate] = []


def apply(locate: Locate) -> None:
    _locators[:] = [locate]

    @replace(ngram_embedding, "_maps_entry", expects=("ptr",))
    def locate_in_held_file(stock: Any, ptr: int) -> tuple[str, int]:
        return _locators[0](ptr)
