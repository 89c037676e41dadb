"""What a request's own tokens say about its next ones: the passage that they repeat, and their language."""

from collections.abc import Sequence

import numpy as np

from strata_kernels.drafts.repeats import MATCHED_TOKENS
from strata_kernels.matmul.spans import SPAN_ROWS, span_of

RECENT_TOKENS = 2048  # that say which language is spoken
COMMON_SPANS = 10  # a vocabulary starts with English and code, which any conversation may turn to
LONGEST_MATCH = 64  # of the places that match this far, the latest is followed


class Text:
    def __init__(self) -> None:
        self._room = np.empty(0, np.int32)
        self._tokens = self._room
        self._distance = 0

    def catch_up(self, tokens: Sequence[int]) -> None:
        """`tokens` are all of the request's so far."""
        known = min(len(self._tokens), len(tokens))
        if len(tokens) > len(self._room):
            self._room = np.resize(self._room, len(tokens) * 5 // 4)
        self._room[known : len(tokens)] = tokens[known:]
        self._tokens = self._room[: len(tokens)]

    def find_repeat(self) -> int:
        """How far back the last MATCHED_TOKENS stood before, or 0. A passage is followed for as long as it matches."""
        tokens, distance = self._tokens, self._distance
        if not (distance and np.array_equal(tokens[-MATCHED_TOKENS:], tokens[:-distance][-MATCHED_TOKENS:])):
            self._distance = self._search() if len(tokens) > MATCHED_TOKENS else 0
        return self._distance

    def likely_spans(self, vocab_size: int) -> int:
        """A mask. Each language has its own stretches of a vocabulary, and the last holds the special tokens."""
        recent = np.flatnonzero(np.bincount(self._tokens[-RECENT_TOKENS:] // SPAN_ROWS.value)) * SPAN_ROWS.value
        return sum(1 << span for span in {*range(COMMON_SPANS), *map(span_of, (*recent.tolist(), vocab_size - 1))})

    def _search(self) -> int:
        tokens, last = self._tokens, len(self._tokens) - 1
        ends = np.flatnonzero(tokens[:last] == tokens[last])
        for back in range(1, min(LONGEST_MATCH, last)):
            longer = ends[(ends >= back) & (tokens[ends - back] == tokens[last - back])]
            if not len(longer):
                if back < MATCHED_TOKENS:
                    return 0
                break
            ends = longer
        return last - int(ends[-1])
