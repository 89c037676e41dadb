import pytest
import torch

from strata_kernels.drafts.repeats import COPIED, DROPPED, MATCHED_TOKENS, Texts, continue_repeats

PASSAGE = list(range(100, 100 + MATCHED_TOKENS))
REPEAT = [*PASSAGE, 1, 2, 3, 4, 9, *PASSAGE]
NONE = [DROPPED] * 3

# The text, its distance, the block's draft, and those that must follow it.
CASES = {
    "a repeat": (REPEAT, 21, 1, [2, 3, 4]),
    "a period shorter than the window": ([5, 6] * 10, 2, 5, [6, 5, 6]),
    "the block disagrees": (REPEAT, 21, 7, NONE),
    "the last token has left it": ([*REPEAT, 8], 21, 2, NONE),
    "the earliest token differs": ([0, *REPEAT[1:]], 21, 1, NONE),
    "no repeat is known": ([0] * 40, 0, 0, NONE),
    "the distance is past the start": ([0] * 20, 5, 0, NONE),
}


@pytest.mark.parametrize("most", [1, 2, 4])
def test_drafts_follow_a_repeat_only_while_it_holds(most, device):
    texts, distances, firsts, expected = zip(*CASES.values(), strict=True)
    slots = torch.arange(len(CASES), 0, -1)
    tokens, lengths = torch.zeros(len(CASES) + 1, 50, dtype=torch.int32), torch.zeros(len(CASES) + 1, dtype=torch.int32)
    for slot, text in zip(slots, texts, strict=True):
        tokens[slot, : len(text)], lengths[slot] = torch.tensor(text), len(text)
    drafts = torch.tensor(firsts, device=device)[:, None].repeat(1, most)
    confidences, distances = torch.full(drafts.shape, 0.5, device=device), torch.tensor(distances, device=device).int()

    continue_repeats(drafts, confidences, Texts(tokens.to(device), lengths.to(device)), slots.to(device), distances)

    assert drafts.tolist() == [[first, *rest][:most] for first, rest in zip(firsts, expected, strict=True)]
    assert confidences.tolist() == [[0.5, *[COPIED * (rest != NONE)] * 3][:most] for rest in expected]
