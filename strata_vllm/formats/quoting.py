"""Text from a model's files, made fit for a message: escaped, so that it cannot drive the terminal, and short."""

from collections.abc import Iterable

MAX_CHARACTERS = 120


def quote(value: object) -> str:
    text = repr(value[:MAX_CHARACTERS] if isinstance(value, str | list) else value)
    return text if len(text) <= MAX_CHARACTERS else text[:MAX_CHARACTERS] + "..."


def quote_all(values: Iterable[object], limit: int = 5) -> str:
    items = list(values)
    rest = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(map(quote, items[:limit])) + rest
