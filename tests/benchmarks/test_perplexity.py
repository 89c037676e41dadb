import math

import pytest

from benchmarks.accuracy.perplexity import (
    cut_chunks,
    perplexity,
    read_text,
    score_chunks,
    score_in_decode,
    score_prompt,
)
from benchmarks.harness.endpoint import Completion


class CountingModel:
    """Each character is a token, numbered from 1, whose loss is its number."""

    def tokenize(self, text):
        return list(range(1, len(text) + 1))

    def complete(self, prompt, max_tokens, prompt_logprobs):
        return Completion([0], "", [], [{}, *({token: -token, 0: -0.1} for token in prompt[1:])])


def test_only_tokens_after_the_middle_of_whole_chunks_are_scored():
    assert list(score_chunks(CountingModel(), "x" * 23, context=8)) == [[6, 7, 8], [14, 15, 16]]
    assert list(score_chunks(CountingModel(), "x" * 23, context=8, chunks=1)) == [[6, 7, 8]]


def test_bos_replaces_the_first_token_of_each_chunk():
    assert cut_chunks([9, 1, 2, 3, 4, 5], context=3, bos=9) == [[9, 1, 2], [9, 4, 5]]


def test_a_text_shorter_than_two_chunks_is_refused():
    with pytest.raises(ValueError, match="needs 16"):
        cut_chunks(range(15), context=8, bos=None)


def test_perplexity_is_the_geometric_mean():
    assert perplexity([math.log(2), math.log(8)]) == pytest.approx((4, 4 * math.log(2)))


def test_text_loses_one_last_newline_only(tmp_path):
    (tmp_path / "text").write_bytes(b"a\r\nb\n\n")
    assert read_text(tmp_path / "text") == "a\r\nb\n"


class ForcedModel(CountingModel):
    def complete(self, prompt, max_tokens, logprobs, vllm_xargs):
        reply = vllm_xargs["reply"][:max_tokens]
        return Completion(reply, "", [{token: -token, 0: -0.1} for token in reply], [])


def test_decode_scores_the_tokens_that_prefill_does():
    chunk = list(range(1, 9))
    assert score_in_decode(ForcedModel(), chunk) == score_prompt(CountingModel(), chunk) == [6, 7, 8]
