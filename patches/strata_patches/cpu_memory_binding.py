"""With no GPU, skip binding memory to a NUMA node. vLLM's CPU worker always calls a C++ op of its CPU build for it."""

import torch


def apply() -> None:
    if not hasattr(torch.ops._C, "init_cpu_memory_env"):
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
