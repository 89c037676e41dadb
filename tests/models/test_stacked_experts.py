"""A layer's experts in one tensor, either way round, against their quantizer's own reading."""

import ctypes

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from benchmarks.accuracy.quantizing import quantize_stack
from strata_kernels.quants import ggml
from strata_vllm.device.host_memory import HostMemory
from strata_vllm.errors import StrataError
from strata_vllm.experts.budgeted_store import BudgetedStore
from strata_vllm.experts.host import HostExperts
from strata_vllm.experts.store import ExpertStore
from strata_vllm.formats.safetensors import read_tensors
from strata_vllm.formats.stacked_experts import find_stacks, take_stacked

BLOCK, NUM_EXPERTS = "model.layers.0.mlp.experts", 3
GATE_UP, DOWN = f"{BLOCK}.gate_up_proj", f"{BLOCK}.down_proj"


def made(form, hidden, width, is_transposed):
    """The file's tensors, and gate, up and down. Every tile has a size of its own, so that a wrong scale shows."""
    tensors, values, generator = {}, [], torch.Generator().manual_seed(0)
    for name, rows, columns in ((GATE_UP, 2 * width, hidden), (DOWN, hidden, width)):
        sizes = torch.linspace(1, 9, NUM_EXPERTS * rows).view(-1, rows, 1) * torch.linspace(3, 1, columns)
        stack = (torch.randn(NUM_EXPERTS, rows, columns, generator=generator) * sizes).bfloat16()
        stored, own = quantize_stack(name, stack, form) if form else ({name: stack}, stack.float())
        tensors |= {key: each.mT.contiguous() if is_transposed and each.ndim else each for key, each in stored.items()}
        values += own.chunk(2, 1) if name == GATE_UP else [own]
    return tensors, values


def opened(tensors, hidden, folder):
    save_file(tensors, folder / "m")
    stored = read_tensors(folder / "m")
    (stack,) = find_stacks(stored, hidden)
    experts = HostExperts.repacked(take_stacked(folder, stored, stack, NUM_EXPERTS, hidden))
    assert not stored
    return experts


def assert_holds(experts, values, is_on_disk=False):
    if not is_on_disk:
        experts.hold(host := HostMemory(None))
    store = BudgetedStore([experts], HostMemory(None), 0) if is_on_disk else ExpertStore([experts], host)
    for expert in range(NUM_EXPERTS):
        addresses = store.locate(0, np.array([expert]))[:, expert].tolist()
        for address, matrices, expected in zip(addresses, experts.stored, values, strict=True):
            matrix = matrices[expert]
            blocks = torch.frombuffer(bytearray(ctypes.string_at(address, matrix.num_bytes)), dtype=torch.uint8)
            assert torch.equal(ggml.dequantize(blocks.view(matrix.shape[0], -1), matrix.qtype), expected[expert])


# Gate and up share a tile; a square down; a square gate and up; tiles cut short both ways.
@pytest.mark.parametrize(("hidden", "width"), [(256, 192), (256, 256), (256, 128), (160, 96)])
@pytest.mark.parametrize(
    ("form", "is_transposed"),
    [("block-fp8", False), ("block-fp8", True), ("modelopt-fp8", False), ("modelopt-fp8", True), (None, True)],
)
def test_ram_gets_the_quantizers_values(form, is_transposed, hidden, width, tmp_path):
    tensors, values = made(form, hidden, width, is_transposed)

    assert_holds(opened(tensors, hidden, tmp_path), values)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_disk_tier_gets_them_too(is_transposed, tmp_path):
    tensors, values = made("block-fp8", 256, 192, is_transposed)

    assert_holds(opened(tensors, 256, tmp_path), values, is_on_disk=True)


def test_each_expert_may_have_one_scale(tmp_path):
    tensors, values = made("modelopt-fp8", 256, 192, is_transposed=False)
    factors = torch.tensor([1.0, 2.0, 4.0]).view(-1, 1, 1)
    tensors |= {f"{name}_scale_inv": tensors.pop(f"{name}_weight_scale") * factors for name in (GATE_UP, DOWN)}

    assert_holds(opened(tensors, 256, tmp_path), [each * factors for each in values])


@pytest.mark.parametrize(("hidden", "width"), [(256, 192), (256, 256), (256, 128)])
def test_rows_of_floats_are_left_to_vllm(hidden, width, tmp_path):
    save_file(made(None, hidden, width, is_transposed=False)[0], tmp_path / "m")

    assert not list(find_stacks(read_tensors(tmp_path / "m"), hidden))


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        (f"{DOWN}_scale_inv", None, "lacks its scales"),
        (GATE_UP, None, "lacks the tensor"),
        (f"{GATE_UP}_scale_inv", lambda scales: scales.mT, "of shape (3, 3, 2), but"),
        (f"{GATE_UP}_scale_inv", lambda scales: scales[:2], "of shape (2, 2, 3), but"),
        (f"{DOWN}_scale_inv", lambda scales: scales.to(torch.uint8), "is U8"),
        (GATE_UP, lambda codes: codes.view(torch.float8_e5m2), "is F8_E5M2"),
        (f"{DOWN}_bias", lambda _: torch.ones(3, 256), "format that Strata lacks"),
    ],
)
def test_a_bad_tensor_is_named(name, change, cause, tmp_path):
    tensors = made("block-fp8", 256, 192, is_transposed=True)[0]
    before = tensors.pop(name, None)

    with pytest.raises(StrataError) as refusal:
        opened(tensors | ({name: change(before).contiguous()} if change else {}), 256, tmp_path)

    assert cause in str(refusal.value) and f"'{name}'" in str(refusal.value)
