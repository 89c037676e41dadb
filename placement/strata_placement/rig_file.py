"""Rig files: TOML with one [host] table, and a [[gpu]] table for each card."""

import codecs
import difflib
import json
import re
import tomllib
from collections.abc import Collection
from dataclasses import asdict, fields
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from strata_placement.errors import PlanError
from strata_placement.rig import Gpu, Host, Rig

VERSION = 1
MOST_BYTES, MOST_GPUS = 64 * 1024, 16
_adapter = cache(TypeAdapter)


def read_rig(path: Path) -> Rig:
    try:
        with path.open("rb") as file:
            return parse_rig(_decode(file.read(MOST_BYTES + 1)))
    except OSError as error:
        raise PlanError(f"Cannot read the rig file {path}: {error.strerror}. `strata rig` prints one.") from error
    except PlanError as error:
        raise PlanError(f"{path}: {error}") from error


def parse_rig(text: str) -> Rig:
    top = _keys(_load(text), ("version", "host", "gpu"), "the file")
    if (version := top.get("version", VERSION)) not in (VERSION, str(VERSION)):
        raise PlanError(f"version is {_shown(version)}, but Strata reads version {VERSION}.")
    if "host" not in top:
        raise PlanError(f"the table [host] is missing. Add it, with {', '.join(each.name for each in fields(Host))}.")
    tables = top.get("gpu", [])
    tables = tables if isinstance(tables, list) else [tables]
    if not 1 <= len(tables) <= MOST_GPUS:
        raise PlanError(f"there are {len(tables)} [[gpu]] tables. Write one for each card, from 1 to {MOST_GPUS}.")
    host = _read(top["host"], Host, "[host]")
    gpus = tuple(_read(table, Gpu, f"[[gpu]] {index}") for index, table in enumerate(tables))
    for index, gpu in enumerate(gpus):
        if gpu.used_mib > gpu.vram_mib:
            raise PlanError(f"used_mib in [[gpu]] {index} is {gpu.used_mib}, but must be at most its vram_mib.")
        if gpu.uuid and gpu.uuid in (earlier.uuid for earlier in gpus[:index]):
            raise PlanError(f"uuid in [[gpu]] {index} is that of an earlier card. Give each its own, or leave it out.")
    return Rig(host, gpus)


def format_rig(rig: Rig) -> str:
    tables = [("[host]", asdict(rig.host))]
    tables += [("[[gpu]]", asdict(gpu) | {"capability": "{}.{}".format(*gpu.capability)}) for gpu in rig.gpus]
    lines = [f"version = {VERSION}"]
    for heading, values in tables:
        lines += ["", heading]
        lines += [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in values.items() if value]
    return "\n".join(lines) + "\n"


def _decode(data: bytes) -> str:
    if len(data) > MOST_BYTES:
        raise PlanError(f"a rig file has at most {MOST_BYTES // 1024} KiB, and this is larger. Check the path.")
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell's > writes
    try:
        return data.decode("utf-16" if is_wide else "utf-8")
    except UnicodeDecodeError as error:
        raise PlanError(f"byte {error.start} is not valid text. Save the file as UTF-8.") from error


def _load(text: str) -> dict[str, Any]:
    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
    # Tables that differ only in case must be one list, in the order written.
    text = re.sub(r"(?im)^[ \t]*\[\[[ \t]*gpu[ \t]*\]\]", "[[gpu]]", text)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        place = re.search(r"\(at line (\d+), column \d+\)$", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().rpartition("\n")[2]
        raise PlanError(
            f"{_shown(line.strip())} is not valid TOML: {str(error)[:120]}. "
            "Write each key once, as key = value, with text in quotes, and start each card with [[gpu]]."
        ) from error


def _keys(table: Any, known: Collection[str], place: str) -> dict[str, Any]:
    """The table, with its keys in lower case."""
    if not isinstance(table, dict):
        raise PlanError(f"{place} is {_shown(table)}, but must be a table. Write [host] once, and [[gpu]] per card.")
    values = {}
    for written, value in table.items():
        key = written.lower().replace("-", "_")
        if key not in known:
            near = difflib.get_close_matches(key[:64], known, n=1)
            fix = f"Did you mean {near[0]}?" if near else f"Its keys are {', '.join(known)}."
            raise PlanError(f"{place} has the unknown key {_shown(written)}. {fix}")
        if key in values:
            raise PlanError(f"{place} has the key {key} twice. Remove one.")
        values[key] = value
    return values


def _read(table: Any, kind: type, place: str) -> Any:
    adapter = _adapter(kind)
    values = _keys(table, [field.name for field in fields(kind)], place)
    try:
        return adapter.validate_python(values)
    except ValidationError as error:
        if missing := [str(fault["loc"][0]) for fault in error.errors() if fault["type"] == "missing"]:
            raise PlanError(f"{place} lacks {', '.join(missing)}. `strata rig` prints a whole file.") from error
        key = str(error.errors()[0]["loc"][0])
        expected = adapter.json_schema()["properties"][key]["description"]
        raise PlanError(f"{key} in {place} is {_shown(values[key])}, but must be {expected}.") from error


def _shown(value: Any) -> str:
    try:
        text = repr(value)
    except ValueError:  # Python prints no integer of thousands of digits
        return "too long"
    return text if len(text) <= 80 else text[:80] + "..."
