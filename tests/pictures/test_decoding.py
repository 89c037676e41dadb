"""Pictures' files: their size in tokens against transformers, their hashes, and what is refused."""

import random

import numpy as np
import pytest
from PIL import Image
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize
from vllm.exceptions import VLLMValidationError
from vllm.renderers.hf import _detect_content_format

from strata_vllm.api.conversation import fit
from strata_vllm.pictures import decoding
from tests.support import llama_cpp
from tests.support.tiny_pictures import as_file, claiming, picture, settings

PNG = as_file(picture(1, 170, 110))


def read(data, **changes):
    decoding.measure(data)
    return decoding.read(data, settings(**changes))


@pytest.mark.parametrize("most", [256, 4096, 16384])
def test_a_picture_is_scaled_as_by_transformers_and_never_past_the_limit(most):
    chance, pictures = random.Random(0), settings(token_pixels=32, most_tokens=most)
    sizes = [(1, 1), (1, 200), (200, 1), (8192, 8192), (115000, 575), (48, 80), (1920, 1080)]
    sizes += [(round(2 ** chance.uniform(5.5, 13)), round(2 ** chance.uniform(5.5, 13))) for _ in range(500)]
    for width, height in sizes:
        rows, columns = decoding.grid_of((width, height), pictures)

        assert (32 * rows, 32 * columns) == smart_resize(height, width, 32, 64 * 32**2, most * 32**2)
        assert 0 < rows * columns <= most and (columns, rows) == decoding.grid_of((height, width), pictures)


@pytest.mark.parametrize(
    ("data", "named"),
    [
        (claiming(8193, 8192), "8,193 by 8,192 pixels, and the limit"),
        (claiming(100_000, 100_000), "more than the limit"),
        (claiming(2010, 10), "over 200 times as long"),
        (PNG[:-100], "damaged"),
        (b"", "not a file of PNG, JPEG"),
        (as_file(picture(1, 20, 20), "TIFF"), "not a file of PNG, JPEG"),
        (b"\0\0\0\x18ftypmp42" + bytes(100), "not a file of PNG, JPEG"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_is_refused(data, named):
    with pytest.raises(VLLMValidationError, match=named):
        read(data)


def test_the_hash_is_of_the_pixels_and_the_tower():
    changed = picture(1, 170, 110)
    changed.putpixel((50, 50), (255, 255, 255))
    others = [read(as_file(changed)), read(PNG, tower_identity="other"), read(PNG, mean=(0.5, 0.5, 0.5))]
    others += [read(as_file(Image.new("RGB", size))) for size in ((160, 320), (320, 160))]

    assert (
        read(PNG)[1] == read(as_file(picture(1, 170, 110), "WEBP", lossless=True))[1] == read(picture(1, 170, 110))[1]
    )
    assert len({digest for _, digest in [read(PNG), *others]}) == 6


def test_a_photo_is_turned_upright_and_what_is_clear_is_white():
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = as_file(picture(1, 170, 110).transpose(Image.Transpose.ROTATE_90), exif=exif)

    assert np.array_equal(read(turned)[0], read(PNG)[0])
    assert (read(as_file(Image.new("RGBA", (20, 20))))[0] == 255).all()


def test_a_tools_picture_returns_to_its_result_if_the_template_shows_it_there():
    template = (llama_cpp.source() / "models/templates/Qwen3.5-4B.jinja").read_text()
    said = [{"role": role, "content": "text"} for role in ("user", "assistant", "tool")]
    image = {"type": "image"}
    shown, asked = ({"role": "user", "content": parts} for parts in ([image], [image, {"type": "text", "text": "?"}]))

    *_, result, next_result, question = fit(template, [*said, shown, said[2], asked], {})[0]

    assert _detect_content_format(template, default="string") == "openai"  # or vLLM would give it no parts
    assert result["role"] == "tool" and result["content"][-1] == image
    assert (next_result, question) == (said[2], asked)
    assert fit("{% for m in messages %}{{ m.content }}{% endfor %}", [*said, shown], {})[0][-1] == shown
