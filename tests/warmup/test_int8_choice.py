"""Which products take int8: what is timed, what is remembered, and that a verdict reaches the kernels."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from vllm.model_executor.layers.linear import ReplicatedLinear

from strata_kernels.int8 import dense as int8_dense
from strata_kernels.int8 import experts as int8_experts
from strata_kernels.int8 import product, sizes, trials
from strata_kernels.int8.trials import Outcome
from strata_kernels.quants.types import BY_NAME
from strata_vllm.engine.warmup import int8_choice
from strata_vllm.layers.linear import PackedLinearMethod
from tests.support import ptx
from tests.support.blocks import random_blocks, relative_error
from tests.support.experts import expected_output, random_step
from tests.support.runners import TOP_K, make_runner

TYPES = ("Q8_0",) * 3, ("F16",) * 3, ("Q8_0",) * 3
FASTER, LITTLE_FASTER, WRONG = Outcome(1, 2.0, 0.01), Outcome(1, 1.1, 0.01), Outcome(1, 2.0, float("nan"))
COMPARE = trials.compare


def packed_layer(name, num_rows, device, kind=ReplicatedLinear):
    blocks, weights = random_blocks(BY_NAME[name], num_rows, 64)
    source = SimpleNamespace(read_blocks=lambda: [(BY_NAME[name], blocks)], shape=weights.shape, input_order=None)
    layer = kind.__new__(kind)
    nn.Module.__init__(layer)
    layer.quant_method, layer.expected = PackedLinearMethod({"weight": source}, device), weights
    layer.quant_method.load()
    return layer


class Start:
    """Two alike layers of experts beside one of floats, and two alike dense layers beside those that int8 leaves."""

    def __init__(self, device, types=TYPES, **options):
        self.device, self.runner = device, make_runner(device, 2, types, width=32, **options)
        self.layers = [packed_layer(*each, device) for each in (("Q8_0", 8), ("Q8_0", 8), ("Q8_0", 1), ("F16", 8))]
        model = nn.ModuleList([*self.layers, packed_layer("Q4_0", 8, device, kind=nn.Module)])
        runtime = mock.Mock(host=SimpleNamespace(store=self.runner.cache.store, top_k=TOP_K))
        runtime.stock.config.model_config.dtype, runtime.stock.runner.get_model = torch.bfloat16, lambda: model
        card = SimpleNamespace(experts=self.runner, driver=SimpleNamespace(device=device))
        self.cases = int8_choice.list_cases(runtime, card)

    def choose(self):
        """Returns the sizes that were chosen: of the experts, and of each dense layer."""
        int8_choice.choose(self.cases, self.device)
        dense = [set().union(*layer.quant_method.int8.values()) for layer in self.layers]
        return self.runner.int8[self.runner.cache.layers[0].shape], *dense


@pytest.fixture
def compare(tmp_path, monkeypatch, device):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "kernels"))
    monkeypatch.setattr(trials, "compare", compare := mock.Mock(return_value=FASTER))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a card")
    if device.type == "cpu":
        monkeypatch.setattr(product, "is_possible", lambda device, dtype: True)
        monkeypatch.setattr(trials, "group_pairs", mock.Mock())  # slow in the interpreter, and never run
    return compare


def test_nothing_is_tried_without_a_card():
    assert not product.is_possible(torch.device("cpu"), torch.bfloat16)


def test_only_a_clear_gain_with_the_same_result_is_taken_and_later_starts_time_nothing(compare, device):
    compare.side_effect = [FASTER, LITTLE_FASTER, WRONG, LITTLE_FASTER, FASTER]

    first, second = Start(device).choose(), Start(device).choose()

    assert first == second == ({0}, {2048}, {2048}, set(), set())
    assert compare.call_count == len(sizes.PAIRS_PER_EXPERT) + len(sizes.DENSE_TOKENS)


def test_another_card_or_shape_and_a_damaged_verdict_are_timed_again(compare, device, tmp_path, monkeypatch):
    def count_timed(**options):
        compare.reset_mock()
        Start(device, **options).choose()
        return compare.call_count

    assert (count_timed(), count_timed(hidden=64)) == (5, 3)
    for verdict in tmp_path.glob(f"kernels/*/{int8_choice.VERDICT_FILE}"):
        verdict.write_bytes(b"\xff")
    assert (count_timed(), count_timed()) == (5, 0)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "another card")
    assert count_timed() == 5


def test_a_full_card_keeps_16_bits_for_this_start_only(compare, device):
    compare.side_effect = torch.OutOfMemoryError
    assert not any(Start(device).choose())
    compare.side_effect = None
    assert Start(device).choose()[0] == set(sizes.PAIRS_PER_EXPERT)


@pytest.mark.slow
@pytest.mark.parametrize("from_disk", [False, True])
def test_a_trial_of_experts_runs_the_layers_own_weights_both_ways(from_disk, device, tmp_path, monkeypatch):
    monkeypatch.setattr(product, "is_possible", lambda device, dtype: True)
    monkeypatch.setattr(int8_choice, "TIMED_PAIRS", 32)
    case = Start(device, ram_file=tmp_path / "experts" if from_disk else None).cases[0]

    with ptx.interpreting(), case.trial(device) as trial:
        assert 1e-3 < relative_error(trial(True), trial(False).cpu()) < 2e-2


@pytest.mark.slow
def test_a_long_prompt_takes_int8_at_the_chosen_sizes(device, monkeypatch):
    monkeypatch.setattr("strata_placement.cost.calibration.LONG_PAIRS_PER_EXPERT", 1)
    monkeypatch.setattr(int8_experts, "round_rows", rounding := mock.Mock(wraps=int8_experts.round_rows))
    runner = make_runner(device, 2, TYPES[:1], width=32)
    layer, step = runner.originals[0], random_step(runner.originals[0], 5, TOP_K)

    for chosen in ({64, 256}, {0}):
        runner.int8[layer.shape] = chosen
        with ptx.interpreting():
            out = runner(0, *(tensor.to(device) for tensor in step))
        assert rounding.called == (0 in chosen)
        assert relative_error(out, expected_output(layer, *step)) < 1.5e-2


@pytest.mark.gpu
def test_a_card_times_every_case_and_its_dense_layers_follow_the_verdicts(compare, device, monkeypatch):
    outcomes = []
    compare.side_effect = lambda trial: outcomes.append(COMPARE(trial)) or FASTER
    monkeypatch.setattr(int8_dense, "linear", linear := mock.Mock(wraps=int8_dense.linear))
    start = Start(device)
    start.choose()
    assert len(outcomes) == 5 and all(each.agrees and each.speedup > 0 for each in outcomes)

    for num_tokens in (511, 512):
        linear.reset_mock()
        layer, x = start.layers[1], torch.randn(num_tokens, 64).bfloat16()
        assert relative_error(layer.quant_method.apply(layer, x.to(device)), x.float() @ layer.expected.T) < 1e-2
        assert linear.called == (num_tokens == 512)
