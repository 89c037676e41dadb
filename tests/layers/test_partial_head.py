import math

import pytest
import torch

from strata_kernels.matmul import dense
from strata_kernels.matmul.spans import SPAN_ROWS
from strata_kernels.quants.types import BY_NAME
from strata_vllm.layers.partial_head import PartialHead
from tests.support.blocks import random_blocks, relative_error

SPAN, QTYPE = SPAN_ROWS.value, BY_NAME["Q4_0"]


def test_a_draft_scores_the_chosen_spans_and_no_others(device):
    blocks, weights = random_blocks(QTYPE, 2 * SPAN + 50, 32)
    blocks, x = blocks.to(device), torch.randn(2, 32, generator=torch.Generator().manual_seed(0))
    head = PartialHead(blocks, dense.PackedMatrix(blocks.data_ptr(), QTYPE, *weights.shape))
    assert relative_error(head(x.to(device)), x @ weights.T) < 1e-3

    head.choose(0b101)
    logits, is_scored = head(x.to(device)).cpu(), torch.arange(len(weights)) // SPAN != 1

    assert relative_error(logits[:, is_scored], x @ weights[is_scored].T) < 1e-3
    assert (logits[:, ~is_scored] == -math.inf).all()
    assert head.scored_share == pytest.approx(is_scored.float().mean())
