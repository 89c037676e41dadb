import asyncio
import random
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import TokenizersBackend
from vllm.renderers import hf
from vllm.renderers.params import ChatParams, TokenizeParams

from strata_patches import chat_tokens
from strata_vllm.api import known_tokens
from strata_vllm.api.known_tokens import KnownTokens

PARTS = [
    "<|start|>",
    "<|end|>",
    "<|end|>x",
    "<|",
    "a",
    "e",
    "\u0301",
    "word",
    " ",
    "  ",
    "\n",
    "\u0338",
    "<",
    "a<",
    "x",
]
TOKENIZERS = {
    "plain": (pre_tokenizers.ByteLevel(add_prefix_space=False), []),
    "a space first": (pre_tokenizers.Metaspace(prepend_scheme="first"), []),
    "a longer token": (pre_tokenizers.ByteLevel(), [AddedToken("<|end|>x", normalized=False)]),
    "an overlap": (pre_tokenizers.ByteLevel(), [AddedToken("a<", normalized=False)]),
    "strips left": (pre_tokenizers.ByteLevel(), [AddedToken("<|end|>x", normalized=False, lstrip=True)]),
    "strips right": (pre_tokenizers.ByteLevel(), [AddedToken("word", normalized=False, rstrip=True)]),
    "a whole word": (pre_tokenizers.ByteLevel(), [AddedToken("word", normalized=False, single_word=True)]),
    "normalized": (pre_tokenizers.ByteLevel(), [AddedToken("a<", normalized=True)]),
}


def random_text(rng):
    return "".join(rng.choices(PARTS, k=40))


def train(kind="plain"):
    tokenizer, rng = Tokenizer(models.BPE()), random.Random(0)
    tokenizer.normalizer, (tokenizer.pre_tokenizer, added) = normalizers.NFC(), TOKENIZERS[kind]
    trainer = trainers.BpeTrainer(vocab_size=90, show_progress=False)
    tokenizer.train_from_iterator([random_text(rng) for _ in range(50)], trainer)
    tokenizer.add_special_tokens(["<|start|>", "<|end|>"])
    tokenizer.add_tokens(added)
    return TokenizersBackend(tokenizer_object=tokenizer)


@pytest.fixture(autouse=True)
def short_pieces(monkeypatch):
    monkeypatch.setattr(known_tokens, "SHORTEST_PIECE", 1)


@pytest.fixture
def watched():
    """A tokenizer, and the texts that it has been given."""
    texts = []

    class Watched(TokenizersBackend):
        def __call__(self, text, **options):
            texts.append(text)
            return super().__call__(text, **options)

    return Watched(tokenizer_object=train().backend_tokenizer), texts


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_pieces_give_the_tokens_of_the_whole_text(kind):
    tokenizer, rng = train(kind), random.Random(1)
    known = KnownTokens(tokenizer)

    for text in ["", *(random_text(rng) for _ in range(200))]:
        assert known.encode(text, "") == tokenizer.encode(text, add_special_tokens=False)


def test_a_piece_that_is_too_long_to_keep_is_still_encoded(watched, monkeypatch):
    monkeypatch.setattr(known_tokens, "MOST_TOKENS", known_tokens.TOKENS_FOR_A_KEY + 2)
    (tokenizer, texts), text = watched, "a\nx\na\nx"
    known = KnownTokens(tokenizer)

    assert known.encode(text, "") == known.encode(text, "") == tokenizer.encode(text)
    assert texts == [text] * 2


def test_a_turn_encodes_only_what_is_new_under_its_own_salt(watched):
    (tokenizer, texts), renderer = watched, object.__new__(hf.HfRenderer)
    chat_tokens.apply(known_tokens.encode)

    async def render_messages(text, params):
        return [], {"prompt": text}

    async def unchanged(prompt, *args, **kwargs):
        return prompt

    renderer.tokenizer, renderer.model_config = tokenizer, SimpleNamespace(is_encoder_decoder=False)
    renderer.render_messages_async, renderer.process_for_engine_async = render_messages, unchanged
    renderer._get_default_media_io_kwargs, renderer._apply_chat_media_io_kwargs = dict, Mock()
    renderer._tokenize_text_prompt_async = lambda *args: asyncio.to_thread(renderer._tokenize_text_prompt, *args)

    def encoded_for(text, salt, **options):
        texts.clear()
        params = TokenizeParams(max_total_tokens=None, **{"add_special_tokens": False} | options)
        rendering = renderer.render_chat_async([text], ChatParams(), params, prompt_extras={"cache_salt": salt})
        expected = {"prompt": text, "prompt_token_ids": tokenizer.encode(text), "cache_salt": salt}
        assert asyncio.run(rendering)[1] == [expected]
        return texts

    assert encoded_for("<|start|>a<|end|>", "ours") == ["<|start|>a", "<|end|>"]
    assert encoded_for("<|start|>a<|end|><|start|>x", "ours") == ["<|start|>x"]
    assert encoded_for("<|start|>a<|end|>", "theirs") == ["<|start|>a", "<|end|>"]
    assert encoded_for("<|start|>a<|end|>", "ours", add_special_tokens=True) == ["<|start|>a<|end|>"]
