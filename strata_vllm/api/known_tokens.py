"""Remembers the tokens of a chat's messages. Tokenizing 100,000 tokens again at each turn would take 0.4 s.

A tokenizer first cuts a text at its added tokens, and then encodes each piece alone. So the result is exact.
"""

import hashlib
import itertools
import re
import threading
from array import array
from functools import cache
from typing import Any

from cachetools import LRUCache

MOST_TOKENS, TOKENS_FOR_A_KEY = 1 << 22, 64  # 16 MiB
SHORTEST_PIECE = 1024  # characters, so that a text of nothing but added tokens makes few


class KnownTokens:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._openers, self._lock = tokenizer, _openers(tokenizer), threading.Lock()
        self._known: LRUCache[bytes, array[int]] = LRUCache(MOST_TOKENS, lambda each: len(each) + TOKENS_FOR_A_KEY)

    def encode(self, text: str, salt: str) -> list[int]:
        """Salts share nothing, or a reply's delay would tell what another user has sent."""
        tokens, salted = array("i"), _digest(salt)
        for piece in self._cut(text):
            key = salted + _digest(piece)
            with self._lock:
                known = self._known.get(key)
            if known is None:
                known = array("i", self._tokenizer(piece, add_special_tokens=False)["input_ids"])
                if len(known) + TOKENS_FOR_A_KEY <= MOST_TOKENS:
                    with self._lock:
                        self._known[key] = known
            tokens += known
        return tokens.tolist()

    def _cut(self, text: str) -> list[str]:
        """Before an added token, since some tokenizers give the very start of a text a space."""
        starts = [0]
        while self._openers and (found := self._openers.search(text, starts[-1] + SHORTEST_PIECE)):
            starts.append(found.start())
        return [text[start:end] for start, end in itertools.pairwise([*starts, len(text)])]


def encode(tokenizer: Any, text: str, salt: str) -> list[int]:
    return _known_to(tokenizer).encode(text, salt)


_known_to = cache(KnownTokens)


def _openers(tokenizer: Any) -> re.Pattern[str] | None:
    """Matches the added tokens that always begin a piece, whatever stands before them."""
    if not getattr(tokenizer, "is_fast", False) or tokenizer.split_special_tokens:
        return None
    added = [token for token in tokenizer.added_tokens_decoder.values() if not token.normalized]
    if any(token.lstrip or token.single_word for token in added):
        return None
    inner = {character for token in added for character in token.content[1:]}
    texts = [token.content for token in added if token.content[0] not in inner and not token.content[0].isspace()]
    return re.compile("|".join(map(re.escape, texts))) if texts else None


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()
