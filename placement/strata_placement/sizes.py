"""Sizes as people type and read them."""

import re

MIB, GIB = 1 << 20, 1 << 30
LARGEST = 1 << 50

_SIZE = re.compile(r"(\d{1,16}(?:\.\d{0,16})?|\.\d{1,16})\s*(?:([kmgt])(?:i?b|i)?|(b))?", re.IGNORECASE | re.ASCII)


def parse_size(text: str) -> int:
    """Bytes. Every unit is binary, as on a graphics card's box: 12G, 12gb and 12 GiB are the same."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise ValueError(f"{text!r} is not a size. Write one like 700MiB or 11.5GiB.")
    number, prefix, in_bytes = match.groups()
    if not prefix and not in_bytes and float(number):
        raise ValueError(f"{text!r} has no unit. Write {number}MiB or {number}GiB.")
    size = int(float(number) * 1024 ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0))
    if size > LARGEST:
        raise ValueError(f"{text!r} is more than the largest size, 1024TiB.")
    return size


def format_size(num_bytes: float) -> str:
    if abs(num_bytes) >= 10 * GIB:
        return f"{num_bytes / GIB:.1f} GiB"
    return f"{num_bytes / MIB:,.0f} MiB" if abs(num_bytes) >= MIB else f"{num_bytes / 1024:.0f} KiB"
