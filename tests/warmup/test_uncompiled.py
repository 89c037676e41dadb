"""A rehearsal reaches functions that vLLM marks with torch.compile."""

import pytest
import torch

from strata_patches import dry_launches, uncompiled


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_marked_function_is_not_traced(fullgraph):
    def refuse(graph, inputs):
        raise AssertionError("it was traced")

    marked = torch.compile(lambda x: x + torch.empty(2), backend=refuse, fullgraph=fullgraph)
    with torch.compiler.set_stance("default"), dry_launches.zeroed_tensors():  # the first restores the stance
        uncompiled.apply()
        assert marked(torch.ones(2)).tolist() == [1, 1]
