"""A layer's page in a block of the KV cache: rows for its tokens or their pools, and rings of its latest tokens.

What is needed only of recent tokens lies in a ring in the block that they belong to. So a block, whole or as far as it
was filled, has all that the next token needs, and it is cached, copied and parked like any other.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

LEAST_BLOCK, USUAL_BLOCK = 128, 1024  # in tokens. Each block has its own rings, so short ones waste memory.
SLACK = 8


class Rows(NamedTuple):
    width: int
    ratio: int = 1  # tokens to a row
    offset: int = 0  # in a page, in values


class Ring(NamedTuple):
    width: int
    history: int  # the tokens before a step's first that it must have
    slack: int = SLACK  # the tokens that may be written and then taken back, as drafts are
    offset: int = 0


Parts = Mapping[str, Rows | Ring]


def lay_out(parts: Parts, block_size: int, slack: int = SLACK) -> tuple[dict[str, Any], int]:
    """The parts, one after another, and the values of a page for each of its tokens."""
    placed: dict[str, Any] = {}
    end = 0
    for name, part in parts.items():
        if isinstance(part, Ring):
            placed[name], num_rows = part._replace(offset=end, slack=slack), part.history + slack
        else:
            placed[name], num_rows = part._replace(offset=end), block_size // part.ratio
        end += num_rows * part.width
    return placed, -(-end // block_size)
