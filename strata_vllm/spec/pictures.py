"""What the API server and the workers agree on about pictures."""

from typing import Any

from pydantic import BaseModel, ConfigDict

DEFAULT_COUNT = 100  # in a request
LEAST_TOKENS, DEFAULT_TOKENS = 64, 4096  # of one picture

Channels = tuple[float, float, float]


class Pictures(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    marks: tuple[str, str, str]  # the tokens before a picture, in it, and after it
    token_pixels: int  # along each side of what becomes one token
    most_tokens: int
    most_count: int
    mean: Channels
    deviation: Channels
    rope: dict[str, Any]  # the parameters that share a head out among a position's three axes
    tower_identity: str  # part of each picture's hash, so that no other tower's state is taken for this one's
