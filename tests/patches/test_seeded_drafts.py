"""A Markov chain stands in for the model. The right text is what vLLM's sampler draws with no drafts."""

import importlib.util
import random
from unittest.mock import create_autospec

import pytest
import torch
import triton
from vllm import triton_utils
from vllm.v1.worker.gpu.spec_decode import rejection_sampler

from strata_kernels.drafts.accept import accept_drafts
from strata_patches import seeded_drafts

VOCABULARY, MOST, LENGTH = 3, 4, 12
TEMPERATURES, SEEDS = [1.0, 0.0, 1.0], [11, 5, -7]  # by slot
SLOTS = [2, 0, 1]
STANDARD = {"use_fp64": False, "use_block_verification": False, "fly_window_size": 0}


@pytest.fixture
def chain(device):
    return torch.randn(VOCABULARY, VOCABULARY, generator=torch.Generator().manual_seed(0)).to(device)


@pytest.fixture(autouse=True)
def stock(monkeypatch):
    """With no GPU, vLLM was imported without Triton. So its sampler is loaded again, for the interpreter."""
    for name, value in {"HAS_TRITON": True, "triton": triton, "tl": triton.language}.items():
        monkeypatch.setattr(triton_utils, name, value)
    spec = importlib.util.find_spec("vllm.v1.worker.gpu.sample.gumbel")
    gumbel = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(gumbel)
    monkeypatch.setattr(seeded_drafts, "gumbel_sample", gumbel.gumbel_sample)
    stock = create_autospec(rejection_sampler.rejection_sample)
    monkeypatch.setattr(rejection_sampler, "rejection_sample", stock)
    seeded_drafts.apply(accept_drafts)
    return stock


def undrafted_texts(chain):
    device, texts = chain.device, [[0] for _ in SLOTS]
    slots, temperatures, seeds = (torch.tensor(values, device=device) for values in (SLOTS, TEMPERATURES, SEEDS))
    for position in range(LENGTH):
        logits, positions = chain[[text[-1] for text in texts]], torch.full_like(slots, position)
        drawn = seeded_drafts.gumbel_sample(logits, slots, temperatures, seeds, positions, False, False)
        texts = [[*text, token] for text, token in zip(texts, drawn.tolist(), strict=True)]
    return texts


def step(chain, texts, drafts):
    """The tokens that each text gains."""
    windows = [[text[-1], *drafted] for text, drafted in zip(texts, drafts, strict=True)]
    rows = [
        (token, len(text) - 1 + at, slot, at)
        for text, window, slot in zip(texts, windows, SLOTS, strict=True)
        for at, token in enumerate(window)
    ]
    with chain.device:
        inputs, positions, slots, places = torch.tensor(rows).T.contiguous()
        first_rows = torch.tensor([0, *map(len, windows)]).cumsum(0).int()
        tokens, counts = rejection_sampler.rejection_sample(
            chain[inputs.clamp(min=0)], None, inputs.int(), first_rows, positions, torch.tensor(SLOTS), slots, places,
            torch.tensor(TEMPERATURES), torch.tensor(SEEDS), MOST, None, **STANDARD,
        )  # fmt: skip
    return [row[:count] for row, count in zip(tokens.tolist(), counts.tolist(), strict=True)]


def test_a_seed_gives_the_undrafted_text_whatever_is_drafted(chain):
    draw, texts = random.Random(0), [[0] for _ in SLOTS]

    while min(map(len, texts)) <= LENGTH:
        drafts = [[draw.randrange(-1, VOCABULARY) for _ in range(draw.randint(0, MOST))] for _ in SLOTS]
        texts = [text + gained for text, gained in zip(texts, step(chain, texts, drafts), strict=True)]

    assert [text[: LENGTH + 1] for text in texts] == undrafted_texts(chain)


def test_every_right_draft_is_accepted_up_to_the_first_wrong_or_dropped_one(chain):
    first, second, third = (text[1:] for text in undrafted_texts(chain))
    drafts = [first[:MOST], [second[0], (second[1] + 1) % VOCABULARY, second[2]], [third[0], third[1], -1, third[3]]]

    assert step(chain, [[0]] * 3, drafts) == [first[: MOST + 1], second[:2], third[:3]]


@pytest.mark.parametrize("rule", [{"use_block_verification": True}, {"fly_window_size": 2}, {"watermarking": [True]}])
def test_a_rule_that_the_user_asked_for_is_left_to_vllm(stock, rule):
    assert rejection_sampler.rejection_sample(*[None] * 12, **STANDARD | rule) is stock.return_value
