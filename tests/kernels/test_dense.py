import pytest
import torch

from strata_kernels.matmul import dense
from strata_kernels.matmul.spans import SPAN_ROWS
from strata_kernels.quants import ggml
from strata_kernels.quants.types import BY_NAME
from tests.support.blocks import awkward_width, every_type, random_blocks, relative_error


def as_matrix(blocks, qtype, num_columns):
    return dense.PackedMatrix(blocks.data_ptr(), qtype, len(blocks), num_columns)


@every_type
def test_expanded_rows_equal_ggmls_for_arbitrary_bytes(qtype, device):
    width = awkward_width(qtype)
    generator = torch.Generator().manual_seed(1)
    blocks = torch.randint(256, (37, qtype.num_bytes(width)), dtype=torch.uint8, generator=generator)
    expected = ggml.dequantize(blocks, qtype)
    blocks, indices = blocks.to(device), torch.randperm(37, generator=generator)[:29]
    out = torch.full((30, width), torch.nan, device=device)

    dense.expand_rows(as_matrix(blocks, qtype, width), out[:29], indices.to(device))

    comparable = expected[indices].isfinite()  # random bytes hold some infinite scales
    assert comparable.float().mean() > 0.8
    # Types with an offset may round twice where ggml fuses, relative to the block's largest term.
    tolerance = 1e-6 * expected[indices].abs().nan_to_num(0, 0, 0).reshape(-1, 8).amax(1).repeat_interleave(8)
    assert ((out[:29].cpu() - expected[indices]).abs() <= tolerance.view(29, width) + 1e-37)[comparable].all()
    assert out[29].isnan().all()


@pytest.mark.parametrize(("num_tokens", "first"), [(1, 0), (1, 2), (1, 4), (3, 2)])
def test_some_columns_of_a_wider_tensor_reach_the_kernels_aligned(num_tokens, first, device):
    qtype = BY_NAME["Q8_0"]
    blocks, weights = random_blocks(qtype, 11, 64)
    wide = torch.randn(num_tokens, 72, generator=torch.Generator().manual_seed(2)).bfloat16()
    blocks, out = blocks.to(device), torch.empty(num_tokens, 11, dtype=wide.dtype, device=device)

    x = dense.as_input(wide.to(device)[:, first : first + 64])
    dense.linear(as_matrix(blocks, qtype, 64), x, out)

    assert x.data_ptr() % 16 == 0
    assert relative_error(out, wide[:, first : first + 64].float() @ weights.T) < 1e-2


@every_type
def test_matvec_matches_ggmls_weights(qtype, device):
    width = awkward_width(qtype)
    blocks, weights = random_blocks(qtype, 11, width)
    blocks, x = blocks.to(device), torch.randn(1, width, generator=torch.Generator().manual_seed(2))
    out = torch.full((1, 11), torch.nan, device=device)

    dense.linear(as_matrix(blocks, qtype, width), x.to(device), out)

    assert relative_error(out, x @ weights.T) < 3e-4


@pytest.mark.parametrize("name", ["Q2_0", "IQ3_S", "IQ4_NL", "Q4_K", "Q5_K", "Q6_K"])
@pytest.mark.parametrize("head_rows_per_sm", [0, dense.HEAD_ROWS_PER_SM])
def test_a_tall_matrix_times_one_token_matches_ggmls_weights(name, head_rows_per_sm, device, monkeypatch):
    monkeypatch.setattr(dense, "HEAD_ROWS_PER_SM", head_rows_per_sm)
    monkeypatch.setattr(dense, "TALL_ROWS_PER_SM", 0)
    monkeypatch.setattr(dense, "matvec", None)
    blocks, weights = random_blocks(BY_NAME[name], 21, 1024)
    blocks, x = blocks.to(device), torch.randn(1, 1024, generator=torch.Generator().manual_seed(2)).half()
    out = torch.full((1, 23), torch.nan, device=device)

    dense.linear(as_matrix(blocks, BY_NAME[name], 1024), x.to(device), out[:, 1:-1])

    assert relative_error(out[:, 1:-1], x.float() @ weights.T) < 3e-4
    assert out.isnan().sum() == 2


@pytest.mark.parametrize(("multiply", "num_tokens"), [(dense.matvec, 1), (dense.tall_matvec, 1), (dense.window, 2)])
def test_rows_outside_the_spans_are_left_alone(multiply, num_tokens, device):
    """Only the short last span is wanted, since the interpreter is slow."""
    qtype, first = BY_NAME["Q4_0"], SPAN_ROWS.value
    last, weights = random_blocks(qtype, 21, 512)
    blocks = torch.cat([last[:1].repeat(first, 1), last]).to(device)
    x = torch.randn(num_tokens, 512, generator=torch.Generator().manual_seed(2)).half()
    out = torch.full((num_tokens, len(blocks)), torch.nan, device=device)

    multiply(as_matrix(blocks, qtype, 512), x.to(device), out, torch.tensor([0b10], device=device))

    assert out[:, :first].isnan().all()
    assert relative_error(out[:, first:], x.float() @ weights.T) < 1e-3


@every_type
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 1e-3), (torch.bfloat16, 5e-3)])
def test_window_matches_ggmls_weights(qtype, dtype, tolerance, device):
    width = awkward_width(qtype)
    blocks, weights = random_blocks(qtype, 11, width)
    blocks, x = blocks.to(device), torch.randn(3, width, generator=torch.Generator().manual_seed(2)).to(dtype)
    out = torch.full((3, 11), torch.nan, dtype=x.dtype, device=device)

    dense.window(as_matrix(blocks, qtype, width), x.to(device), out)

    assert relative_error(out, x.float() @ weights.T) < tolerance


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("num_tokens", [2, 11, 19, 65])
def test_linear_writes_only_its_columns(num_tokens, dtype, device, monkeypatch):
    monkeypatch.setattr(dense, "EXPANDED_BYTES", 1)
    qtype, num_rows = BY_NAME["Q6_K"], 133 if num_tokens > dense.MAX_WINDOW_TOKENS else 19
    blocks, weights = random_blocks(qtype, num_rows, 256)
    blocks, x = blocks.to(device), torch.randn(num_tokens, 256, generator=torch.Generator().manual_seed(3)).to(dtype)
    out = torch.full((num_tokens + 1, num_rows + 5), torch.nan, dtype=dtype, device=device)

    dense.linear(as_matrix(blocks, qtype, 256), x.to(device), out[:-1, 3:-2])

    assert relative_error(out[:-1, 3:-2], x.float() @ weights.T) < 5e-3
    assert out.isnan().sum() == out.numel() - num_tokens * num_rows


def test_reordered_columns_equal_torchs(device):
    x, order = torch.randn(3, 300, device=device), torch.randperm(300, generator=torch.manual_seed(4)).to(device)

    assert torch.equal(dense.reorder_columns(x, order), x[:, order])
