"""Flags' values as people type them. Each parser raises ValueError with the cause and the fix."""

import re
from collections.abc import Callable, Collection, Mapping
from itertools import pairwise
from typing import Any

from strata_placement.errors import PlanError
from strata_placement.options import MOST_CARDS, MOST_DRAFT_TOKENS, WORKLOADS, GpuChoice, PlanOptions
from strata_placement.sizes import parse_size, refuse_decimal_comma

KV_CACHE_DTYPES = ("auto", "bfloat16", "float16", "fp8", "fp8_e4m3", "fp8_e5m2")
VLLM_FLAGS = ("max_model_len", "max_num_seqs", "kv_cache_dtype")
ON, OFF = ("on", "true", "yes"), ("off", "false", "no", "none")

_NUMBER = re.compile(r"[0-9]{1,9}")
_MULTIPLES = {"": 1, "k": 1000, "m": 1000**2, "K": 1024, "M": 1024**2}


def parse_options(given: Mapping[str, object]) -> PlanOptions:
    """Keys are the flags' names without `--` or `--strata-`, and with underscores. None is a flag left out."""
    fields: dict[str, Any] = {}
    for name, value in given.items():
        flag = ("--" if name in VLLM_FLAGS else "--strata-") + name.replace("_", "-")
        if name not in PARSERS:
            raise PlanError(f"The planner has no flag {flag}. `strata plan --help` lists them.")
        try:
            if value is not None:
                fields["keeps_order" if name == "gpu_order" else name] = PARSERS[name](str(value).strip())
        except ValueError as error:
            raise PlanError(f"{flag}: {error}") from error
    return PlanOptions(**fields)


def parse_gpus(text: str) -> tuple[GpuChoice, ...]:
    refuse_decimal_comma(text)
    entries = [entry.partition(":") for entry in text.split(",")]
    if len(entries) > MOST_CARDS:
        raise ValueError(f"it names {len(entries)} cards, and a plan has at most {MOST_CARDS}.")
    return tuple(GpuChoice(_card(name), parse_size(cap) if has_cap else None) for name, has_cap, cap in entries)


def parse_split(text: str) -> tuple[int, ...]:
    parts = [part.strip() for part in text.split(",")]
    if not all(map(_NUMBER.fullmatch, parts)):
        raise ValueError(f"{text!r} is not a split. Write auto, or the first layer of each later stage, as in 16,32.")
    cuts = tuple(map(int, parts))
    if any(before >= after for before, after in pairwise((0, *cuts))):
        raise ValueError(f"{text!r} leaves a stage with no layer. Write rising numbers from 1, as in 16,32.")
    return cuts


def parse_helpers(text: str) -> tuple[str, ...]:
    return () if text.lower() in OFF else tuple(map(_card, text.split(",")))


def parse_reserve(text: str) -> tuple[int, ...]:
    refuse_decimal_comma(text)
    return tuple(map(parse_size, text.split(",")))


def parse_share(text: str) -> float:
    return _fraction(text, "is not a share. Write auto, or")


def parse_probability(text: str) -> float:
    return _fraction(text, "is not a probability. Write")


def _fraction(text: str, fault: str) -> float:
    number = text.removesuffix("%")
    if re.fullmatch(r"\d+\.?\d*|\.\d+", number) and (share := float(number) / (100 if "%" in text else 1)) <= 1:
        return share
    raise ValueError(f"{text!r} {fault} a number from 0 to 1, with a decimal point, such as 0.4.")


def parse_mtp(text: str) -> str:
    if not text:
        raise ValueError("the value is empty. Write auto, off, or the path of a draft.")
    return "off" if text.lower() in OFF else "auto" if text.lower() in ("auto", *ON) else text


def parse_context(text: str) -> int | None:
    """As vLLM reads it: 32k is 32,000 and 32K is 32,768."""
    if text.lower() in ("auto", "-1"):
        return None
    match = re.fullmatch(r"([0-9]{1,9})|([0-9]{1,9}(?:\.[0-9]{1,9})?)([kmKM])", text)
    if match and (length := round(float(match[1] or match[2]) * _MULTIPLES[match[3] or ""])) >= 2:
        return length
    raise ValueError(f"{text!r} is not a context length. Write auto, or 2 or more tokens, as in 32768 or 32K.")


def _card(text: str) -> str:
    name = text.strip()
    if not (_NUMBER.fullmatch(name) or name.upper().startswith("GPU-")):
        raise ValueError(f"{name!r} is not a card's index or UUID. Write cards as in 0,1.")
    return name


def _count(least: int, most: int, fault: str = "") -> Callable[[str], int]:
    def parse(text: str) -> int:
        if _NUMBER.fullmatch(text) and least <= int(text) <= most:
            return int(text)
        raise ValueError(f"{text!r} is not {fault or f'a whole number from {least} to {most:,}'}.")

    return parse


def _one_of(words: Collection[str]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if word := next((word for word in words if word.replace("_", "-") == text.lower().replace("_", "-")), None):
            return word
        raise ValueError(f"{text!r} is not a choice. Write one of {', '.join(words)}.")

    return parse


def or_auto(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    return lambda text: None if text.lower() == "auto" else parse(text)


PARSERS: dict[str, Callable[[str], Any]] = {
    "gpus": parse_gpus,
    "split": or_auto(parse_split),
    "gpu_order": lambda text: _one_of(("auto", "as-given"))(text) == "as-given",
    "helpers": or_auto(parse_helpers),
    "workload": _one_of(WORKLOADS),
    "reserve": parse_reserve,
    "ram": or_auto(parse_size),
    "cpu_share": or_auto(parse_share),
    "cpu_threads": or_auto(_count(1, 4096, "a number of threads. Write auto, or 1 to 4,096")),
    "mtp": parse_mtp,
    "draft_tokens": or_auto(
        _count(0, MOST_DRAFT_TOKENS, f"a number of drafts. Write auto, or 0 to {MOST_DRAFT_TOKENS}")
    ),
    "max_model_len": parse_context,
    "max_num_seqs": _count(1, 65536),
    "kv_cache_dtype": _one_of(KV_CACHE_DTYPES),
}
