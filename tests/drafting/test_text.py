import random

import pytest

from strata_kernels.drafts.repeats import MATCHED_TOKENS
from strata_kernels.matmul.spans import SPAN_ROWS, wanted_rows
from strata_vllm.drafting.text import COMMON_SPANS, LONGEST_MATCH, RECENT_TOKENS, Text

VOCAB = 248_320


def text_of(tokens):
    text = Text()
    text.catch_up(tokens)
    return text


def matched(tokens, distance):
    places = range(len(tokens) - 1, distance - 1, -1)
    return next((n for n, at in enumerate(places) if tokens[at] != tokens[at - distance]), len(places))


@pytest.mark.parametrize("seed", range(12))
def test_a_repeat_is_found_whenever_there_is_one_and_the_longest_is_taken(seed):
    generator, tokens, text, num_found = random.Random(seed), [], Text(), 0
    while len(tokens) < 250:
        first = generator.randrange(len(tokens) + 1)
        copied = tokens[first : first + generator.randrange(60)]
        for token in (*copied, *generator.choices(range(2 + seed % 3), k=generator.randrange(1, 4))):
            tokens.append(token)
            text.catch_up(tokens)
            longest = min(LONGEST_MATCH, max((matched(tokens, each) for each in range(1, len(tokens))), default=0))
            followed, fresh = text.find_repeat(), text_of(tokens).find_repeat()
            assert bool(followed) == bool(fresh) == (longest >= MATCHED_TOKENS)
            if followed:
                assert matched(tokens, followed) >= MATCHED_TOKENS and matched(tokens, fresh) >= longest
                num_found += 1
    assert num_found


def test_of_two_versions_of_a_file_the_later_is_followed():
    start = list(range(100, 200))

    assert text_of([*start, 1, *start, 2, *start]).find_repeat() == 101


def scored(tokens, vocab=VOCAB):
    return {row for rows in wanted_rows(text_of(tokens).likely_spans(vocab), vocab) for row in rows}


def test_the_vocabulary_follows_the_language():
    common, other = scored([5, 70_000]), 150_000

    assert common >= {*range(COMMON_SPANS * SPAN_ROWS.value), VOCAB - 1} and len(common) < 0.42 * VOCAB
    assert scored([other] + [5] * (RECENT_TOKENS - 1)) - common == set(range(147_456, 156_672))
    assert scored([other] + [5] * RECENT_TOKENS) == common


@pytest.mark.parametrize("vocab", [300, 49_155, 100_000, 700_000])
def test_every_token_of_any_vocabulary_can_be_drafted(vocab):
    assert scored([*range(0, vocab, 1000)], vocab) == set(range(vocab))
