"""A picture's file as far as its pixels, and an mmproj with odd metadata as far as a read of each weight."""

import functools
import os

from vllm.exceptions import VLLMValidationError

from strata_vllm.formats.gguf.shards import hold_shards, read_shards
from strata_vllm.models.common.gguf_model import open_gguf
from strata_vllm.models.common.tower import read_gguf_tower
from strata_vllm.pictures import decoding
from tests.fuzz import headers
from tests.support.tiny_pictures import MOST_TOKENS, as_file, picture, seeing_model, settings

__all__ = ["VLLMValidationError", "read_mmproj", "read_picture", "seeds"]


def seeds():
    return [as_file(picture(1, 12, 9), kind) for kind in decoding.FORMATS]


def read_picture(data, folder):
    rows, columns = decoding.grid_of(decoding.measure(data), settings())
    pixels, _ = decoding._read(data, settings())
    assert pixels.size == rows * columns * 3 * settings().token_pixels ** 2 and rows * columns <= MOST_TOKENS


@functools.cache
def _model():
    model = seeing_model("qwen35moe")
    return open_gguf(model.gguf), model.mmproj


def read_mmproj(data, folder):
    (model, mmproj), path = _model(), folder / "mmproj.gguf"
    path.write_bytes(headers.edited(data, mmproj))
    os.truncate(path, 1 << 20)
    for weight in read_gguf_tower(model, read_shards(hold_shards(path))).weights.values():
        weight.read_float()
