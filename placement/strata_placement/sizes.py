"""Sizes as people type and read them."""

import re

MIB, GIB = 1 << 20, 1 << 30
LARGEST = 1 << 50

_SIZE = re.compile(r"(\d{1,16}(?:\.\d{0,16})?|\.\d{1,16})\s*(?:([kmgt])(?:i?b|i)?|(b))?", re.IGNORECASE | re.ASCII)
_SIZE_WITH_COMMA = re.compile(r"(?<![\w.-])(\d{1,16}),(\d{1,16})\s*([kmgtb][ib]{0,2})\b", re.IGNORECASE | re.ASCII)


def parse_size(text: str) -> int:
    """Bytes. Every unit is binary, as on a graphics card's box: 12G, 12gb and 12 GiB are the same."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        refuse_decimal_comma(text)
        raise ValueError(f"{text!r} is not a size. Write one like 700MiB or 11.5GiB.")
    number, prefix, in_bytes = match.groups()
    if not prefix and not in_bytes and float(number):
        raise ValueError(f"{text!r} has no unit. Write {number}MiB or {number}GiB.")
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", number) and (prefix or "k").lower() in "km":  # too fine for such units
        whole = number.replace(".", "")
        raise ValueError(f"{text!r} is ambiguous: the point may mark thousands. Write {whole}, or fewer decimals.")
    size = int(float(number) * 1024 ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0))
    if size > LARGEST:
        raise ValueError(f"{text!r} is more than the largest size, 1024TiB.")
    return size


def refuse_decimal_comma(text: str) -> None:
    """In 0,5GiB the comma may part two values, or mark decimals or thousands."""
    if match := _SIZE_WITH_COMMA.search(text):
        whole, rest, unit = match.groups()
        raise ValueError(
            f"{text!r} is ambiguous. Write decimals with a point, as in {whole}.{rest[:2]}{unit}, and thousands with "
            "no mark. In a list, give every size its unit."
        )


def format_size(num_bytes: float) -> str:
    if abs(num_bytes) >= 10 * GIB:
        return f"{num_bytes / GIB:.1f} GiB"
    return f"{num_bytes / MIB:,.0f} MiB" if abs(num_bytes) >= MIB else f"{num_bytes / 1024:.0f} KiB"
