"""Keep vLLM's worker on CUDA's default stream. It would move to a new one, and has no setting for that.

Our other threads start on the default stream too, and what they queue between steps must come before the next step.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from vllm.v1.worker import gpu_worker

from strata_patches.replace import swapped


@contextmanager
def kept() -> Iterator[None]:
    """Around `init_device`. vLLM makes no stream later either, once one has been set."""
    with swapped(gpu_worker, "current_stream", lambda: torch.cuda.set_stream(torch.cuda.default_stream())):
        yield
