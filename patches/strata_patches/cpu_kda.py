"""With no GPU, run Kimi Delta Attention's Triton kernels in the interpreter.

On the CPU, vLLM replaces decode's convolution with a C++ kernel that only its CPU build has. And the others call
`exp` by names that were bound before the interpreter had put its own functions in Triton's place.
"""

from importlib import import_module, util
from typing import Any

import triton.language as tl
from vllm import platforms

from strata_patches.model_parts import substitute
from strata_patches.replace import swapped

_KDA, _SHARED = "vllm.models.glm5next.nvidia.ops.third_party.kda", "vllm.third_party.flash_linear_attention.ops"
_ALIASES = {
    f"{_KDA}.kernels": ("exp2", "log"),
    f"{_KDA}.fused_recurrent": ("exp",),
    f"{_SHARED}.chunk_delta_h": ("exp", "exp2"),
}


def apply() -> None:
    for module, names in _ALIASES.items():
        substitute(module, **{name: lambda x, name=name: getattr(tl, name)(x) for name in names})
    # One kernel converts its loop's counter, which in the interpreter is Python's own integer.
    vars(import_module(f"{_SHARED}.chunk_delta_h"))["range"] = lambda n: (tl.full((), i, tl.int32) for i in range(n))
    spec: Any = import_module("vllm.model_executor.layers.mamba.ops.causal_conv1d").__spec__
    as_on_a_gpu = util.module_from_spec(spec)
    with swapped(type(platforms.current_platform), "is_cpu", lambda self: False):
        spec.loader.exec_module(as_on_a_gpu)
    substitute("vllm.models.glm5next.common.kda", causal_conv1d_update=as_on_a_gpu.causal_conv1d_update)
