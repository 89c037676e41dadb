"""Flags' values as people type them, where pydantic has no such type. Each ValueError has the cause and the fix."""

import os
import re
from itertools import pairwise
from pathlib import Path

from strata_placement.options import MOST_CARDS, GpuChoice
from strata_placement.sizes import MIB, parse_size, refuse_decimal_comma

ON, OFF = ("on", "true", "yes"), ("off", "false", "no", "none")
_NUMBER = re.compile(r"[0-9]{1,9}")
_MULTIPLES = {"": 1, "k": 1000, "m": 1000**2, "K": 1024, "M": 1024**2}


def gpus(text: str) -> tuple[GpuChoice, ...]:
    refuse_decimal_comma(text)
    entries = [entry.partition(":") for entry in text.split(",")]
    if len(entries) > MOST_CARDS:
        raise ValueError(f"it names {len(entries)} cards, and a plan has at most {MOST_CARDS}.")
    return tuple(GpuChoice(_card(name), parse_size(cap) if has_cap else None) for name, has_cap, cap in entries)


def split(text: str) -> tuple[int, ...]:
    parts = [part.strip() for part in text.split(",")]
    if not all(map(_NUMBER.fullmatch, parts)):
        raise ValueError(f"{text!r} is not a split. Write auto, or the first layer of each later stage, as in 16,32.")
    cuts = tuple(map(int, parts))
    if any(before >= after for before, after in pairwise((0, *cuts))):
        raise ValueError(f"{text!r} leaves a stage with no layer. Write rising numbers from 1, as in 16,32.")
    return cuts


def helpers(text: str) -> tuple[str, ...]:
    return () if text.lower() in OFF else tuple(map(_card, text.split(",")))


def sizes(text: str) -> tuple[int, ...]:
    refuse_decimal_comma(text)
    return tuple(map(parse_size, text.split(",")))


def fraction(text: str) -> str | float:
    return float(text[:-1]) / 100 if re.fullmatch(r"[0-9]{0,9}\.?[0-9]{1,9}%", text) else text


def companion(text: str) -> str:
    if not text:
        raise ValueError("the value is empty. Write auto, off, or the path of a file.")
    if text.lower() in ("auto", *ON, *OFF):
        return "off" if text.lower() in OFF else "auto"
    return str(path(text)) if text[0] == "~" or os.path.exists(text) else text


def path(text: str) -> Path:
    if not text:
        raise ValueError("the path is empty.")
    if text.lower() in ("auto", *ON, *OFF):
        raise ValueError(f"it takes a path, not {text!r}. Leave the flag out, or write ./{text} if that is the name.")
    return Path(os.path.expanduser(text)).absolute()


def disk_cache(text: str) -> int | None:
    if 0 < (size := parse_size(text)) < MIB:
        raise ValueError(f"{text!r} is under 1 MiB, which holds no conversation. Give a size such as 20GiB, or off.")
    return size or None


def ram_cache(text: str) -> int:
    return 0 if text.lower() in OFF else disk_cache(text) or 0


def context(text: str) -> int:
    """As vLLM reads it: 32k is 32,000 and 32K is 32,768."""
    match = re.fullmatch(r"([0-9]{1,9})|([0-9]{1,9}(?:\.[0-9]{1,9})?)([kmKM])", text)
    if match and (length := round(float(match[1] or match[2]) * _MULTIPLES[match[3] or ""])) >= 2:
        return length
    raise ValueError(f"{text!r} is not a context length. Write auto, or 2 or more tokens, as in 32768 or 32K.")


def kv_resident(text: str) -> int | str:
    if text.lower() == "all":
        return "all"
    try:
        return context(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a number of tokens. Write auto, all, or 2 or more, as in 32K.") from None


def _card(text: str) -> str:
    name = text.strip()
    if not (_NUMBER.fullmatch(name) or name.upper().startswith("GPU-")):
        raise ValueError(f"{name!r} is not a card's index or UUID. Write cards as in 0,1.")
    return name
