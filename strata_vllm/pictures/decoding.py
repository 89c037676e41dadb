"""A picture's file, checked from its header, and then decoded and scaled to whole tokens."""

import hashlib
import io
import math
import struct
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import cachetools
import numpy as np
from PIL import Image
from vllm.exceptions import VLLMValidationError
from vllm.multimodal.image import convert_image_mode, normalize_image

from strata_placement.sizes import MIB
from strata_vllm.formats.quoting import quote
from strata_vllm.spec.pictures import LEAST_TOKENS, Pictures

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
MOST_FILE_BYTES = 32 * MIB
MOST_PIXELS = 8192 * 8192
MOST_ASPECT = 200
KEPT_BYTES = 256 * MIB  # of scaled pictures, since a conversation sends all of its own again with each turn

Source = bytes | Image.Image  # the Python API gives the second

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")  # MOST_PIXELS is lower


def refusal(message: str) -> VLLMValidationError:
    return VLLMValidationError(message, parameter="image")


def measure(source: Source) -> tuple[int, int]:
    """Its width and height. No pixel is decoded."""
    with _reading():
        width, height = _open(source).size
    if width * height > MOST_PIXELS:
        raise refusal(f"A picture has {width:,} by {height:,} pixels, and the limit is {MOST_PIXELS:,}. Scale it down.")
    if max(width, height) > MOST_ASPECT * min(width, height) or not width:
        raise refusal(f"A picture of {width:,} by {height:,} is over {MOST_ASPECT} times as long as wide. Crop it.")
    return width, height


def grid_of(size: tuple[int, int], pictures: Pictures) -> tuple[int, int]:
    """Its rows and columns of tokens, as the model's own processor would choose them."""
    unit, (width, height) = pictures.token_pixels, size
    rows, columns = round(height / unit), round(width / unit)
    if rows * columns > pictures.most_tokens:
        excess = math.sqrt(height * width / (pictures.most_tokens * unit**2))
        return max(1, math.floor(height / excess / unit)), max(1, math.floor(width / excess / unit))
    if rows * columns < LEAST_TOKENS:
        lack = math.sqrt(LEAST_TOKENS * unit**2 / (height * width))
        return math.ceil(height * lack / unit), math.ceil(width * lack / unit)
    return rows, columns


def read(source: Source, pictures: Pictures) -> tuple[np.ndarray, str]:
    """uint8 [height, width, 3], and a hash of all that the model's state after it depends on. `measure` it first."""
    return _read_once(source, pictures) if isinstance(source, bytes) else _read(source, pictures)


def _read(source: Source, pictures: Pictures) -> tuple[np.ndarray, str]:
    with _reading():
        image = convert_image_mode(normalize_image(_open(source)), "RGB")  # upright, and on white
        rows, columns = (count * pictures.token_pixels for count in grid_of(image.size, pictures))
        pixels = np.array(image.resize((columns, rows), Image.Resampling.BICUBIC))
    digest = hashlib.sha256(repr((pictures.tower_identity, pictures.mean, pictures.deviation, pixels.shape)).encode())
    digest.update(pixels.data)
    return pixels, digest.hexdigest()


_read_once = cachetools.cached(
    cachetools.LRUCache(KEPT_BYTES, lambda kept: kept[0].nbytes),
    key=lambda source, pictures: (hashlib.sha256(source).digest(), pictures.model_dump_json()),
    lock=threading.Lock(),
)(_read)


def _open(source: Source) -> Image.Image:
    return Image.open(io.BytesIO(source), formats=FORMATS) if isinstance(source, bytes) else source


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError as error:
        raise refusal(f"A picture has more than the limit of {MOST_PIXELS:,} pixels. Scale it down.") from error
    except Image.UnidentifiedImageError as error:
        raise refusal(f"A picture is not a file of {', '.join(FORMATS)}. Convert it to one of these.") from error
    except (OSError, SyntaxError, ValueError, EOFError, LookupError, TypeError, struct.error) as error:
        raise refusal(f"A picture is damaged: {quote(str(error))}. Send it again, whole.") from error
