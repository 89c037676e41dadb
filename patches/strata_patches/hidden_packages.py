"""Make vLLM run as if some of its dependencies were not installed.

It uses FlashInfer and CuTe DSL wherever they can be imported, in places that have no setting: Qwen3.5's norms, the
router, narrow matrices. Each of those has a fallback in Triton or cuBLAS. Importing FlashInfer also starts CUDA.
"""

import os
import sys
from collections.abc import Iterable

_INHERITED = "STRATA_HIDDEN_PACKAGES"


def apply(names: Iterable[str]) -> None:
    """Also for the processes that this one starts."""
    os.environ[_INHERITED] = " ".join(names)
    apply_inherited()


def apply_inherited() -> None:
    for name in os.environ.get(_INHERITED, "").split():
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    if module := sys.modules.get("vllm.utils.flashinfer"):  # it has asked while it was imported
        module.has_flashinfer.cache_clear()
