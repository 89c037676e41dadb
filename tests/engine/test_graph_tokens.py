"""Which of the sizes that have graphs go through decode's kernels, and which run as short prompts."""

from types import SimpleNamespace

import pytest

from strata_vllm.engine.build import _graph_tokens

PROMPTS = [8, 64, 256, 768]


@pytest.mark.parametrize(
    ("ring", "has_helpers", "top_k", "tokens", "kept"),
    [
        (512, False, 10, (64, 768), PROMPTS),
        (512, True, 10, (64, 64), [8, 64]),
        (16, False, 10, (64, 64), [8, 64]),
        (512, False, 16, (768, 768), PROMPTS),
    ],
    ids=["usual", "helped", "little pinning", "a long prompt's size"],
)
def test_only_what_the_host_takes_no_part_in_is_captured_as_a_prompt(ring, has_helpers, top_k, tokens, kept):
    graphs = SimpleNamespace(
        cudagraph_capture_sizes=[1, 4, *PROMPTS],
        prefill_cudagraph_capture_token_sizes=PROMPTS,
        max_cudagraph_capture_size=768,
        max_decode_cudagraph_capture_tokens=64,
    )
    host = SimpleNamespace(top_k=top_k, store=SimpleNamespace(has_small_ring=ring < 512, num_experts=512))

    assert _graph_tokens(graphs, host, has_helpers) == tokens
    assert graphs.prefill_cudagraph_capture_token_sizes == kept
