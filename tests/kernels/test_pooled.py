"""Attention over pools, step by step through a cache of blocks, against plain torch on the whole text at once."""

from typing import NamedTuple

import pytest
import torch

from strata_kernels.pooled import pages, picking, streams
from strata_kernels.pooled.attention import Window, attend
from strata_kernels.pooled.layout import Ring, Rows, lay_out
from strata_kernels.pooled.pooling import Finish, pool
from strata_kernels.pooled.rotation import rotate

EPS, SLACK, NUM_BLOCKS = 1e-5, 2, 24


class Sizes(NamedTuple):
    block: int
    heads: int
    width: int
    ratio: int
    runs: int
    window: int  # with none, tokens are attended to, and pools only pick them
    budget: int


def cache_of(parts, block, device):
    """Nothing may be read that was not written."""
    placed, width = lay_out(parts, block, SLACK)
    return placed, torch.full((NUM_BLOCKS, 1, block, width), torch.nan, dtype=torch.bfloat16, device=device)


def step_of(spans, tables, block, device):
    """`spans` has each request's first position and its end. A request and two tokens of padding follow."""
    counts = torch.tensor([0, *(end - first for first, end in spans), 0])
    firsts, total = counts.cumsum(0).int().to(device), int(counts.sum())
    lengths = torch.tensor([*(end for _, end in spans), 0], dtype=torch.int32, device=device)
    places = torch.empty(total + 2, 3, dtype=torch.int32, device=device)
    pages.locate(places, firsts, lengths, torch.tensor([1] * total + [-1] * 2, device=device), 4)
    table = torch.tensor([*tables, [0] * len(tables[0])], dtype=torch.int32, device=device)
    return pages.Step(places, firsts, table, block, int(counts.max()), int(lengths.max()))


def plainly_rotated(x, positions, frequencies):
    kept, pairs = x.split([x.shape[-1] - 2 * len(frequencies), 2 * len(frequencies)], dim=-1)
    turns = torch.polar(torch.ones(()), positions[:, None] * frequencies)[:, None]
    turned = torch.view_as_complex(pairs.contiguous().unflatten(-1, (-1, 2))) * turns
    return torch.cat([kept, torch.view_as_real(turned).flatten(-2)], dim=-1)


def plainly_normed(x):
    return torch.nn.functional.rms_norm(x, x.shape[-1:], eps=EPS)


def plainly_pooled(members, biases, sizes):
    values, gates = members[: len(members) // sizes.ratio * sizes.ratio].unflatten(0, (-1, sizes.ratio)).chunk(2, -1)
    values, gates = values.chunk(sizes.runs, -1), (gates + biases).chunk(sizes.runs, -1)
    if sizes.runs == 2:
        values, gates = (values[0].roll(1, 0), values[1]), (gates[0].roll(1, 0), gates[1])
        gates[0][0] = -torch.inf
    return (torch.cat(values, 1) * torch.cat(gates, 1).softmax(1)).sum(1)


@pytest.mark.parametrize(
    "sizes",
    [
        Sizes(16, 3, 32, 4, 2, 6, 3),
        Sizes(16, 2, 32, 4, 1, 0, 3),
        pytest.param(Sizes(16, 17, 32, 16, 1, 15, 0), marks=pytest.mark.slow),
        pytest.param(Sizes(1024, 64, 512, 4, 2, 128, 512), marks=pytest.mark.gpu),
        pytest.param(Sizes(1024, 64, 512, 128, 1, 128, 0), marks=pytest.mark.gpu),
        pytest.param(Sizes(1152, 64, 512, 4, 1, 0, 512), marks=pytest.mark.gpu),
    ],
    ids=lambda sizes: "-".join(map(str, sizes)),
)
def test_steps_attend_as_the_whole_text_does(sizes, device):
    torch.manual_seed(0)
    block, width, ratio, length = sizes.block, sizes.width, sizes.ratio, 2 * sizes.block + sizes.block // 4
    own, members = torch.randn(length, width).bfloat16(), torch.randn(length, 2 * sizes.runs * width).bfloat16()
    queries, sinks = (2 * torch.randn(length, sizes.heads, width)).bfloat16(), torch.randn(sizes.heads)
    biases, norm, frequencies = torch.randn(ratio, sizes.runs * width), torch.rand(width) + 0.5, torch.rand(8)
    counts = torch.arange(1, length + 1)[:, None] // ratio
    ranks = torch.rand(length, length // ratio).masked_fill(torch.arange(length // ratio) >= counts, -1)
    best = ranks.topk(sizes.budget or ranks.shape[1])
    is_picked = torch.zeros_like(ranks, dtype=torch.bool).scatter(1, best.indices, best.values >= 0)

    pools, positions = plainly_pooled(members.float(), biases, sizes), torch.arange(length)
    pools = plainly_rotated((plainly_normed(pools) * norm)[:, None], positions[: len(pools)] * ratio, frequencies)[:, 0]
    ages = positions[:, None] - positions
    if sizes.window:
        keys = torch.cat([own.float(), pools, torch.zeros(1, width)])
        is_seen = torch.cat([(ages >= 0) & (ages < sizes.window), is_picked, torch.ones(length, 1) > 0], dim=1)
    else:
        keys, is_seen = (
            own.float(),
            (ages >= 0) & (is_picked.repeat_interleave(ratio, 1) | (positions >= counts * ratio)),
        )
    logits = queries.to(device).float() @ keys.to(device).T * width**-0.5
    if sizes.window:
        logits[..., -1] = sinks
    expected = logits.masked_fill_(~is_seen[:, None].to(device), -torch.inf).softmax(-1) @ keys.to(device)

    parts = {"pools": Rows(width, ratio), "members": Ring(members.shape[1], sizes.runs * ratio - 1)}
    parts["own"] = Ring(width, sizes.window - 1) if sizes.window else Rows(width)
    parts, cache = cache_of(parts, block, device)
    finish = Finish(norm.to(device), EPS, frequencies.to(device))

    def run(spans, tables, num_wrong=0):
        step = step_of(spans, tables, block, device)
        tokens = torch.cat([*(positions[first:end] for first, end in spans), positions[:2]])
        inputs = [each[tokens].to(device) for each in (queries, own, members, best.indices.int())]
        num_right = len(tokens) - 2 - num_wrong
        for each in inputs[1:3]:
            each[num_right:] = 7
        recent = pages.with_history(step, cache, parts["members"], inputs[2])
        pool(step, cache, parts["pools"], parts["members"], recent, biases.to(device), 0, finish)
        picks = inputs[3] if sizes.budget else None
        if sizes.window:
            window = Window(parts["own"], pages.with_history(step, cache, parts["own"], inputs[1]), sinks.to(device))
            attend(step, cache, parts["pools"], inputs[0], width**-0.5, picks, window=window)
        else:
            pages.put(step, cache, parts["own"], inputs[1])
            attend(step, cache, parts["own"], inputs[0], width**-0.5, picks, ratio)
        torch.testing.assert_close(inputs[0][:num_right].float(), expected[tokens[:num_right]], atol=0.06, rtol=0.02)

    first, second, third = [5, 2, 9], [5, 7, 3], [5, 11, 12]
    run([(0, 6)], [first])
    # The second begins where the block ends that the first is filling in the same step.
    run([(6, block + 3), (block, block + 1)], [first, second])
    run([(block + 1, block + 2), (block + 3, block + 5)], [second, first], num_wrong=2)  # drafts that are refused
    run([(block + 3, block + 5)], [first])
    cache[11] = cache[2]  # as a mark does
    run([(block + 5, length - 1), (block + 3, block + 7)], [first, third])
    run([(length - 1, length)], [first])
    assert cache[0].isnan().all()


@pytest.mark.parametrize(
    ("heads", "width", "budget", "length"),
    [(3, 32, 5, 300), pytest.param(64, 128, 512, 40_000, marks=pytest.mark.gpu)],
)
def test_the_best_pools_are_picked_and_ties_go_to_the_first(heads, width, budget, length, device, monkeypatch):
    torch.manual_seed(0)
    block, ratio = length // 20 // 4 * 4 + 4, 4
    parts, cache = cache_of({"keys": Rows(width, ratio)}, block, device)
    table = torch.randperm(NUM_BLOCKS - 1) + 1
    keys = torch.randint(-1, 2, (len(table) * block // ratio, width)).bfloat16()  # so that scores are exact, and tie
    cache[table] = keys.view(len(table), 1, block, -1).to(device)
    ends = [length, length // 2, (budget + 1) * ratio + 1]
    step = step_of([(end - 2, end) for end in ends], [table.tolist()] * 3, block, device)
    queries, weights = torch.randint(-1, 2, (8, heads, width)).bfloat16(), torch.randint(-2, 3, (8, heads)).bfloat16()
    monkeypatch.setattr(picking, "SCORES_BYTES", 3 * 4 * length // ratio)
    if device.type == "cpu":
        monkeypatch.setattr(picking, "SCANNED", 64)

    picks = picking.pick(step, cache, parts["keys"], queries.to(device), weights.to(device), budget)

    scores = ((queries.float() @ keys.float().T).relu() * weights[..., None]).sum(1)
    for token, end in enumerate(end + back for end in ends for back in (-1, 0)):
        best = scores[token, : end // ratio].sort(descending=True, stable=True).indices[:budget]
        assert picks[token].tolist() == sorted(best.tolist())


def test_heads_are_normed_and_rotated_even_at_the_millionth_token(device):
    torch.manual_seed(0)
    x, positions, frequencies = torch.randn(3, 9, 64).bfloat16(), torch.tensor([0, 77, 1_000_000]), torch.rand(8)
    ours = x.to(device, copy=True)
    rotate(ours, positions.to(device), frequencies.to(device), eps=EPS)
    expected = plainly_rotated(plainly_normed(x.float()), positions, frequencies)
    torch.testing.assert_close(ours.float().cpu(), expected, atol=0.02, rtol=0.01)
    rotate(ours, positions.to(device), frequencies.to(device), sign=-1)
    torch.testing.assert_close(ours.float().cpu(), plainly_normed(x.float()), atol=0.03, rtol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("num_tokens", "hidden"), [(3, 384), pytest.param(37, 4096, marks=pytest.mark.gpu)])
def test_streams_mix_as_in_vllms_plain_torch(num_tokens, hidden, device):
    from vllm.model_executor.kernels.mhc.torch import mhc_post_torch, mhc_pre_torch

    torch.manual_seed(0)
    before, output = torch.randn(num_tokens, 4, hidden).bfloat16(), torch.randn(num_tokens, hidden).bfloat16()
    pending = output, torch.rand(num_tokens, 4), torch.rand(num_tokens, 4, 4)
    weights, norm = (torch.randn(24, 4 * hidden) / hidden**0.5, torch.rand(3), torch.randn(24)), torch.rand(hidden)
    mixer = streams.Mixer(*(each.to(device) for each in weights), EPS, 1e-3, 20)

    ours = streams.write_and_read(
        before.to(device), streams.Pending(*(each.to(device) for each in pending)), mixer, norm.to(device)
    )

    after = mhc_post_torch(output, before, pending[1][..., None], pending[2])
    writes, mixing, branch_input = mhc_pre_torch(after, *weights, EPS, 1e-3, 1e-3, 2.0, 20)
    expected = after, writes[..., 0], mixing, plainly_normed(branch_input.float()) * norm
    for each, theirs in zip(ours, expected, strict=True):
        torch.testing.assert_close(each.float().cpu(), theirs.float(), atol=0.02, rtol=0.01)
