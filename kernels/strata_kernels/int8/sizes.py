"""Which kernel is faster depends on a prompt's size, so sizes fall into classes. Each is named by its least."""

from collections.abc import Sequence

DENSE_TOKENS: Sequence[int] = (512, 2048)
PAIRS_PER_EXPERT: Sequence[int] = (0, 64, 256)  # in a long prompt


def class_of(size: int, classes: Sequence[int]) -> int | None:
    return max((least for least in classes if least <= size), default=None)
