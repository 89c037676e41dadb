"""Give a kernel the same key in Triton's cache, whichever kernel was launched before it.

Triton 3.6 takes in the constants of a function that the kernel calls only if it has hashed that function already.
"""

from typing import Any

from triton.runtime.jit import DependenciesFinder

from strata_patches.replace import replace


def apply() -> None:
    @replace(DependenciesFinder, "_update_hash", expects=("func",))
    def update_hash(stock: Any, self: DependenciesFinder, func: Any) -> None:
        func.cache_key  # noqa: B018
        stock(self, func)
