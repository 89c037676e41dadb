"""Experts with biases and other activations than SwiGLU, in each kernel and on the CPU's threads."""

import pytest
import torch
from torch.nn.functional import gelu, pad, silu

from strata_kernels.experts import grouping
from strata_kernels.experts.compute import ExpertPass, ExpertShape
from strata_kernels.experts.gating import CAPPED_SILU, GELU_TANH, Activation
from strata_kernels.helper.dispatch import Batch
from strata_kernels.helper.half_range import RescaledPass
from strata_kernels.host.cpu_team import CpuTeam
from strata_kernels.quants.types import FACTOR_BYTES, MXFP4
from tests.support.blocks import random_blocks, relative_error

LIMIT, FACTOR = 0.75, 1.5
KINDS = {
    "offset": (
        Activation(limit=LIMIT, slope=1.702, offset=1.0),
        lambda gate, up: silu(1.702 * gate.clamp(max=LIMIT)) / 1.702 * (up.clamp(-LIMIT, LIMIT) + 1),
    ),
    "clamped": (Activation(limit=LIMIT), lambda gate, up: silu(gate.clamp(max=LIMIT)) * up.clamp(-LIMIT, LIMIT)),
    "capped": (Activation(CAPPED_SILU, LIMIT), lambda gate, up: silu(gate).clamp(max=LIMIT) * up.clamp(-LIMIT, LIMIT)),
    "gelu": (Activation(GELU_TANH), lambda gate, up: gelu(gate, approximate="tanh") * up),
}
KERNELS = "run_pairs", "run_window", "run_range"


class Experts:
    """Two of them. The clamped kind has factors before its biases."""

    def __init__(self, kind, device, hidden=64, width=32, num_tokens=2):
        activation, self.function = KINDS[kind]
        self.shape = shape = ExpertShape(hidden, width, MXFP4, MXFP4, MXFP4, kind == "clamped", True, activation)
        generator, self.values, self.held = torch.manual_seed(0), [], []
        for seed, (rows, columns) in enumerate([(width, hidden), (width, hidden), (hidden, width)]):
            blocks, weights = random_blocks(MXFP4, 2, rows, columns, seed=seed)
            biases = torch.randn(2, rows, generator=generator) / 2
            factors = torch.full((2, FACTOR_BYTES // 4 * shape.has_factors), FACTOR)
            held = torch.cat([blocks.flatten(1), torch.cat([factors, biases], 1).view(torch.uint8)], 1)
            self.held.append(pad(held, (0, shape.matrix_bytes[seed] - held.shape[1])).to(device))
            self.values.append((weights.double() * FACTOR**shape.has_factors, biases.double()))
        self.addresses = torch.tensor([[one.data_ptr() for one in each] for each in self.held], device=device)
        self.x = 2 * torch.randn(num_tokens, hidden, generator=generator).bfloat16()
        self.ids = torch.tensor([[1, 0]] * num_tokens, dtype=torch.int32)

    def by_pair(self):
        def project(index, x):
            return torch.einsum("erc,tec->ter", self.values[index][0], x) + self.values[index][1]

        x = self.x.double()[:, None].expand(-1, 2, -1)
        gate, up = project(0, x), project(1, x)
        assert 0.05 < (gate > LIMIT).float().mean() < 0.6 and (up < -LIMIT).any()
        return project(2, self.function(gate, up)).flip(1).flatten(0, 1)


def check(work, kernel, experts):
    which = range(2) if kernel == "run_range" else torch.tensor([2, 0, 1], dtype=torch.int32, device=work.ids.device)
    getattr(work, kernel)(grouping.group_pairs(work.ids, 2, 128 if len(work.ids) > 64 else 32), which)
    assert max(map(relative_error, work.outputs, experts.by_pair())) < 1e-2


@pytest.mark.parametrize(
    ("kind", "kernel"),
    [
        ("offset", "run_window"),
        ("offset", "run_range"),
        ("clamped", "run_pairs"),
        ("capped", "run_range"),
        ("gelu", "run_range"),
    ],
)
def test_kernels(kind, kernel, device):
    experts = Experts(kind, device, num_tokens=1)
    check(ExpertPass(experts.shape, experts.x.to(device), experts.ids.to(device), experts.addresses), kernel, experts)


@pytest.mark.gpu
@pytest.mark.parametrize(("kernel", "num_tokens"), [*zip(KERNELS, (1, 11, 40), strict=True), ("run_range", 150)])
def test_kernels_on_rows_of_90_blocks(kernel, num_tokens, device):
    experts = Experts("offset", device, 2880, 2880, num_tokens)
    check(ExpertPass(experts.shape, experts.x.to(device), experts.ids.to(device), experts.addresses), kernel, experts)


def test_a_helper_in_float16_does_not_scale_the_biases(device):
    experts, weights = Experts("offset", device), torch.ones(2, 2, device=device)
    batch = Batch(experts.ids.to(device), weights, experts.x.half().to(device), experts.addresses)
    middle = batch.x.new_empty(4, experts.shape.width)

    check(
        RescaledPass(experts.shape, batch, middle.float(), middle, batch.x.repeat(2, 1).float()), "run_range", experts
    )

    assert (weights == 1).all()


@pytest.mark.parametrize("kind", KINDS)
def test_on_the_cpu(kind):
    experts, weights = Experts(kind, "cpu", 96, 64, num_tokens=5), torch.rand(5, 2, generator=torch.manual_seed(1))

    out = CpuTeam([experts.shape], 2, 2).run(0, experts.addresses.numpy(), experts.x, experts.ids, weights)

    assert relative_error(out, (experts.by_pair().view(5, 2, -1) * weights[..., None]).sum(1)) < 1.5e-2
