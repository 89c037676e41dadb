"""Prompts over expanded latents, against torch in float64."""

from itertools import accumulate, pairwise

import pytest
import torch

from strata_kernels.kv.expanded import Requests, attend_expanded

HEADS, SCALE = 3, 0.11


@pytest.mark.parametrize(("key_width", "value_width"), [(192, 128), (256, 256), (72, 48)])
@pytest.mark.parametrize(
    ("num_queries", "num_keys"), [((131, 1, 40), None), ((5, 130, 2), (97, 32, 0))], ids=["new tokens", "context"]
)
def test_results_and_their_sums_are_torchs(key_width, value_width, num_queries, num_keys, device):
    query_starts, key_starts = ([0, *accumulate(each)] for each in (num_queries, num_keys or num_queries))
    generator = torch.Generator().manual_seed(0)
    queries, keys, both = (
        torch.randn(starts[-1], HEADS, width, generator=generator).to(device, torch.bfloat16)
        for starts, width in ((query_starts, key_width), (key_starts, key_width), (key_starts, 64 + value_width))
    )
    values = both[..., 64:]  # as vLLM leaves them, behind a part of each key
    queries = queries.transpose(0, 1).contiguous().transpose(0, 1)  # as transformers leaves them
    requests = Requests(*torch.tensor([query_starts, key_starts], device=device).int(), max(num_queries))

    out, log_totals = attend_expanded(queries, keys, values, requests, SCALE, is_causal=num_keys is None)

    for own, seen in zip(pairwise(query_starts), pairwise(key_starts), strict=True):
        own, seen = slice(*own), slice(*seen)
        logits = torch.einsum("qhw,khw->hqk", queries[own].double(), keys[seen].double()) * SCALE
        if num_keys is None:
            logits += torch.full_like(logits, -torch.inf).triu(1)
        expected = torch.einsum("hqk,khw->qhw", logits.softmax(-1), values[seen].double())
        torch.testing.assert_close(out[own].double(), expected, atol=0.02, rtol=0.01)
        torch.testing.assert_close(log_totals[:, own].double().exp(), logits.exp().sum(-1), atol=0, rtol=1e-3)
