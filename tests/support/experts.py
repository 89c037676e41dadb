"""Random layers of experts, with their weights as ggml reads them."""

import torch
from torch.nn.functional import silu

from strata_kernels.experts.compute import ExpertShape
from strata_kernels.quants import ggml
from strata_kernels.quants.types import BY_NAME
from strata_vllm.experts.host import HostExperts
from tests.support.blocks import random_blocks


def random_layer(host, num_experts, types=("F16",) * 3, hidden=32, width=16, seed=0):
    layer = HostExperts(ExpertShape(hidden, width, *(BY_NAME[name] for name in types)), num_experts).allocate(host)
    for i, (matrices, shape) in enumerate(zip(layer.matrices, [(width, hidden)] * 2 + [(hidden, width)], strict=True)):
        matrices.memory.data.copy_(random_blocks(matrices.qtype, num_experts, *shape, seed=3 * seed + i)[0].flatten())
    return layer


def random_step(layer, num_tokens, top_k, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = 2 * torch.randn(num_tokens, layer.shape.hidden, generator=generator)
    weights, ids = torch.rand(num_tokens, layer.num_experts, generator=generator).topk(top_k)
    return x.bfloat16(), ids.int(), weights


def expected_output(layer, x, ids, weights):
    out = torch.zeros(x.shape, dtype=torch.float64)
    for expert in ids[ids >= 0].unique().tolist():
        gate, up, down = (ggml.dequantize(*matrix).double() for matrix in layer.blocks(expert))
        out += (silu(x.double() @ gate.T) * (x.double() @ up.T)) @ down.T * (weights * (ids == expert)).sum(1, True)
    return out


def on_disk(layers, path, gap=32):
    """The same layers, written to a file and not held in RAM."""
    copies = [HostExperts(layer.shape, layer.num_experts) for layer in layers]
    with path.open("wb") as file:
        for layer, copy in zip(layers, copies, strict=True):
            copy.paths[:] = path
            for index, matrices in enumerate(layer.matrices):
                file.write(bytes(gap))
                copy.offsets[index] = file.tell() + matrices.num_bytes * torch.arange(layer.num_experts).numpy()
                file.write(matrices.memory.data.numpy().tobytes())
    return copies
