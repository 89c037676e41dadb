"""Checked access to a header's keys. A key with no default is required."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from strata_vllm.errors import StrataError
from strata_vllm.formats.gguf.header import DOWNLOAD_AGAIN
from strata_vllm.formats.quoting import quote

MAX_INTEGER = (1 << 31) - 1


@dataclass(frozen=True)
class Metadata:
    path: Path
    values: dict[str, Any]
    prefix: str = ""

    def under(self, prefix: str) -> "Metadata":
        return replace(self, prefix=f"{self.prefix}{prefix}.")

    def __contains__(self, key: str) -> bool:
        return self.prefix + key in self.values

    def integer(self, key: str, default: int | None = None, *, least: int = 1, most: int = MAX_INTEGER) -> int:
        expected = f"an integer from {least:,} to {most:,}"
        return self._get(key, default, expected, lambda value: type(value) is int and least <= value <= most)

    def number(self, key: str, default: float | None = None, *, allow_zero: bool = False) -> float:
        def is_valid(value: Any) -> bool:
            return type(value) in (int, float) and (0 < value < math.inf or (allow_zero and value == 0))

        return float(self._get(key, default, "a positive number", is_valid))

    def text(self, key: str, default: str | None = None) -> str:
        return self._get(key, default, "a string", lambda value: type(value) is str)

    def flag(self, key: str, default: bool | None = None) -> bool:
        return self._get(key, default, "true or false", lambda value: type(value) is bool)

    def array(self, key: str, kind: type, length: int | None = None) -> list[Any]:
        def is_valid(value: Any) -> bool:  # the items of a GGUF array share one type
            return type(value) is list and length in (None, len(value)) and (not value or type(value[0]) is kind)

        count = "" if length is None else f"{length} "
        return self._get(key, None, f"an array of {count}{kind.__name__} values", is_valid)

    def per_layer(self, key: str, default: int | None = None, *, most: int = MAX_INTEGER) -> int:
        """An integer that may be given for each layer, with 0 for a layer that has no use for it."""
        if type(self.values.get(self.prefix + key)) is not list:
            return self.integer(key, default, most=most)
        values = set(self.array(key, int)) - {0}
        if len(values) > 1:
            raise self.unsupported(key, "needs the same value in every layer")
        return replace(self, values={self.prefix + key: max(values, default=0)}).integer(key, most=most)

    def multiple_and_divisor(self, many_key: str, few_key: str, is_optional: bool = False) -> tuple[int, int]:
        many = self.per_layer(many_key)
        few = self.per_layer(few_key, many if is_optional else None)
        if many % few:
            raise self.invalid(few_key, f"a divisor of {many_key} ({many})")
        return many, few

    def unsupported(self, key: str, instead: str) -> StrataError:
        """For a sound file, which llama.cpp would follow."""
        key = self.prefix + key
        return StrataError(
            f"{self.path} sets {quote(key)} to {quote(self.values.get(key))}, but Strata {instead}. "
            "Use a GGUF file without that setting."
        )

    def invalid(self, key: str, expected: str) -> StrataError:
        key = self.prefix + key
        return StrataError(
            f"{self.path}: key {quote(key)} is {quote(self.values.get(key))}, but must be {expected}. {DOWNLOAD_AGAIN}"
        )

    def _get(self, key: str, default: Any, expected: str, is_valid: Callable[[Any], bool]) -> Any:
        if key not in self:
            if default is None:
                raise StrataError(f"{self.path} lacks the key {quote(self.prefix + key)}. {DOWNLOAD_AGAIN}")
            return default
        if not is_valid(value := self.values[self.prefix + key]):
            raise self.invalid(key, expected)
        return value
