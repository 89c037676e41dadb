"""The int8 kernels, against ggml's weights times activations that ggml's formula for Q8_0 has rounded."""

import pytest
import torch

from strata_kernels.experts import grouping
from strata_kernels.experts.compute import ExpertShape
from strata_kernels.int8 import dense, experts, product
from strata_kernels.int8.product import Tile
from strata_kernels.int8.rounding import round_rows
from strata_kernels.matmul.dense import PackedMatrix
from strata_kernels.quants import types as quant_types
from strata_kernels.quants.types import BY_NAME
from tests.kernels import test_activations
from tests.kernels.test_experts import Experts, activations
from tests.support import ptx
from tests.support.blocks import random_blocks, relative_error

SMALL_TILE = Tile(warps=8, bands=2, vectors=16, run=8)  # for the interpreter
QUICK_TYPES = ("IQ3_S", "Q6_K", "Q4_K")
COVERED = [
    pytest.param(qtype, id=qtype.name, marks=[pytest.mark.slow] * (qtype.name not in QUICK_TYPES))
    for qtype in quant_types.ALL
    if product.covers(qtype)
]


@pytest.fixture(autouse=True)
def _interpreted_ptx():
    with ptx.interpreting():
        yield


def rounded(x):
    units = x.float().unflatten(-1, (-1, 32))
    scales = units.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
    return ((units / scales).round() * scales).flatten(-2).double()


def multiply(qtype, num_rows, x, device, tile):
    """Into some columns of a wider tensor. Returns that, and the weights."""
    blocks, weights = random_blocks(qtype, num_rows, x.shape[1])
    blocks, wide = blocks.to(device), torch.full((len(x) + 1, num_rows + 8), torch.nan, dtype=x.dtype, device=device)
    dense.linear(PackedMatrix(blocks.data_ptr(), qtype, num_rows, x.shape[1]), x.to(device), wide[:-1, 4:-4], tile)
    assert wide[-1].isnan().all() and wide[:, :4].isnan().all() and wide[:, -4:].isnan().all()
    return wide[:-1, 4:-4], weights.double()


def uneven(num_tokens, num_columns, dtype):
    """Each unit has a magnitude and a mean of its own."""
    generator = torch.Generator().manual_seed(3)
    units = torch.randn(num_tokens, num_columns // 32, 33, generator=generator)
    return ((units[..., 1:] + units[..., :1]) * units[..., :1].exp()).flatten(1).to(dtype)


def test_the_common_packs_types_are_covered():
    names = "IQ3_S IQ3_XXS IQ2_S IQ4_NL IQ4_XS Q4_K Q5_K Q6_K Q5_1 Q8_0 Q2_0 MXFP4 NVFP4"
    assert all(product.covers(BY_NAME[name]) for name in names.split())
    assert not any(product.covers(BY_NAME[name]) for name in ("BF16", "FP8_128", "Q2_K", "IQ1_S"))
    assert not experts.covers(ExpertShape(256, 256, BY_NAME["Q4_K"], BY_NAME["Q5_K"], BY_NAME["Q4_K"]))


@pytest.mark.parametrize("qtype", COVERED)
def test_codes_are_multiplied_exactly(qtype, device):
    """In float16, whose own rounding is too fine to hide a wrong code."""
    on_card = device.type == "cuda"
    num_columns = 768 if on_card and qtype.block_weights == 256 else max(256, qtype.block_weights)
    num_columns -= qtype.block_weights * (qtype.block_weights < 128)  # an odd number of blocks, and a partial step
    x = uneven(1200 if on_card else 7, num_columns, torch.float16)

    out, weights = multiply(qtype, 276 if on_card else 28, x, device, Tile() if on_card else SMALL_TILE)

    assert relative_error(out, rounded(x) @ weights.T) < 6e-4
    assert relative_error(out, x.double() @ weights.T) < 8e-3


def test_several_whole_tiles_and_partial_ones(device):
    x = uneven(170, 32, torch.bfloat16)

    out, weights = multiply(BY_NAME["Q8_0"], 132, x, device, Tile())

    assert relative_error(out, rounded(x) @ weights.T) < 3e-3


def test_zeros_stay_zeros_and_a_nan_stays_in_its_token(device):
    x = uneven(4, 64, torch.bfloat16)
    x[0], x[1, 40], x[2] = 0, torch.nan, x[2] * 1e20

    out, weights = multiply(BY_NAME["Q5_1"], 4, x, device, SMALL_TILE)

    assert not out[0].any() and out[1].isnan().all()
    assert all(relative_error(out[i], rounded(x[i]) @ weights.T) < 4e-3 for i in (2, 3))


def test_only_the_bounded_rows_are_rounded(device, monkeypatch):
    x, bounds = uneven(50, 160, torch.bfloat16), torch.tensor([0, 3, 40, 50], dtype=torch.int32, device=device)
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)

    records = round_rows(x.to(device), bounds, range(1, 2)).cpu()

    codes, (scales, sums) = records[..., :128].reshape(50, 8, 32), records[..., 128:].view(torch.float32).split(4, -1)
    assert not records[:3].any() and not records[40:].any() and not codes[:, 5:].any()
    assert relative_error((codes * scales.reshape(50, 8, 1)).flatten(1)[3:40, :160], rounded(x)[3:40]) < 5e-4
    assert torch.equal(codes.sum(-1).float(), sums.flatten(1))


PAIRINGS = "IQ3_S:IQ4_NL IQ3_XXS:Q2_0 IQ2_S:Q8_0 IQ4_XS:Q6_K Q4_K:Q5_1 Q5_K:Q4_K MXFP4:MXFP4"


@pytest.mark.parametrize(
    "types", ["Q8_0:Q5_1", *(pytest.param(each, marks=pytest.mark.slow) for each in PAIRINGS.split())]
)
def test_experts_match_ggmls_weights_a_range_at_a_time(types, device):
    on_card, (gate, down) = device.type == "cuda", map(BY_NAME.get, types.split(":"))
    hidden, width = ((3 if on_card else 1) * max(32, qtype.block_weights) for qtype in (gate, down))
    layer, num_tokens = Experts(ExpertShape(hidden, width, gate, gate, down), 3, device), 300 if on_card else 20
    x, ids = activations(num_tokens, layer), torch.tensor([[2, 0]] * num_tokens, dtype=torch.int32)
    ids[4::5, 1], ids[1] = 1, -1
    tile = Tile() if on_card else SMALL_TILE._replace(warps=4, bands=4)
    work = experts.Int8Pass(layer.shape, x.to(device), ids.to(device), layer.addresses, tile)
    work.outputs.fill_(torch.nan)
    groups, flat = grouping.group_pairs(work.ids, 3, 128 if on_card else 32), ids.flatten()

    work.run_range(groups, range(1, 3))
    assert work.outputs[flat < 1].isnan().all()
    work.run_range(groups, range(1))

    assert work.outputs[flat < 0].isnan().all()
    assert relative_error(work.outputs[flat >= 0], layer.expected(x, ids)[flat >= 0]) < 1.5e-2


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["clamped", "offset"])
def test_factors_biases_and_activations(kind, device):
    on_card = device.type == "cuda"
    layer = test_activations.Experts(kind, device, *((2880, 2880, 150) if on_card else (64, 32, 2)))
    tile = Tile() if on_card else SMALL_TILE._replace(warps=4, bands=4)
    work = experts.Int8Pass(layer.shape, layer.x.to(device), layer.ids.to(device), layer.addresses, tile)

    work.run_range(grouping.group_pairs(work.ids, 2, tile.vectors), range(2))

    assert max(map(relative_error, work.outputs, layer.by_pair())) < 2.5e-2
