"""Turns a --config file into the flags that it stands for. Each value reaches its flag as it was typed.

YAML's own types would change some: `off` into False, `1:24` into 84, `0123` into 83, and nothing into None.
"""

import argparse
import difflib
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from strata_vllm.errors import StrataError

LARGEST = 1 << 18

_SWITCH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NOTHING = ("", "~", "null")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]*)?([eE][-+]?[0-9]+)?|-?\.[0-9]+")
_NOT_YAML = (yaml.YAMLError, RecursionError, ValueError, OverflowError)  # the last two from escapes such as \Uffffffff
_WITH_COMMAS = ("--strata-gpus", "--strata-split", "--strata-helpers", "--strata-reserve")


class _Fault(Exception):
    def __init__(self, node: Node | yaml.Event, problem: str) -> None:
        super().__init__(f", line {node.start_mark.line + 1}: {problem}")  # type: ignore[union-attr]


class _Composer(yaml.BaseLoader):
    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        if isinstance(event, yaml.AliasEvent) or event.anchor or event.tag:
            raise _Fault(event, "YAML gives *, & and ! a meaning before a value. Write the value out, in quotes.")
        return super().compose_node(parent, index)


def read_flags(path: str, actions: Mapping[str, argparse.Action]) -> list[str]:
    """`actions` are the parser's, by each of their flags."""
    try:
        return list(_flags(_settings(Path(os.path.expanduser(path))), actions))
    except StrataError:
        raise
    except _Fault as fault:
        raise StrataError(f"{path}{fault}") from None
    except yaml.MarkedYAMLError as error:  # its own text would quote the line, which may hold a key
        line = (error.context_mark or error.problem_mark).line + 1  # type: ignore[union-attr]
        fix = "Write `name: value`, with plain spaces and no tabs."
        raise StrataError(f"{path}, line {line}: this is not YAML: {error.problem!s:.100}. {fix}") from None
    except _NOT_YAML:
        raise StrataError(f"{path} is not YAML text. Save it as UTF-8, with a `name: value` on each line.") from None
    except OSError as error:
        raise StrataError(f"--config {path} cannot be read: {error.strerror}.") from None


def asks_for_strata(path: str) -> bool:
    """Also if the file has faults, which are then Strata's to report."""
    with suppress(OSError, StrataError):
        data = _read(Path(os.path.expanduser(path)))
        with suppress(*_NOT_YAML):
            if isinstance(root := yaml.compose(data, yaml.BaseLoader), MappingNode):
                return any(_asks(_flag(key), value) for key, value in root.value if isinstance(key, ScalarNode))
        return re.search(rb"(?im)^[^#]*plugin\W*strata", data) is not None
    return False


def _asks(flag: str, value: Node) -> bool:
    if flag == "--additional-config" and isinstance(value, MappingNode):
        return any(key.value == "strata" for key, _ in value.value)
    return flag == "--plugin"


def _read(path: Path) -> bytes:
    if path.exists() and not path.is_file():  # each of the server's processes reads it
        raise StrataError(f"--config {path} is a folder or a pipe. Name a YAML file.")
    with path.open("rb") as file:
        data = file.read(LARGEST + 1)
    if len(data) > LARGEST:
        raise StrataError(f"--config {path} is over {LARGEST >> 10} KiB. Name a YAML file of flags.")
    return data


def _settings(path: Path) -> list[tuple[ScalarNode, Node]]:
    root = yaml.compose(_read(path), _Composer)
    if root is None or (isinstance(root, ScalarNode) and not root.value):
        return []
    if not isinstance(root, MappingNode):
        raise _Fault(root, "this is not a setting. Write `name: value` on each line, with a space after the colon.")
    return _pairs(root)


def _pairs(mapping: MappingNode) -> list[tuple[ScalarNode, Node]]:
    for key, _ in mapping.value:
        if not isinstance(key, ScalarNode):
            raise _Fault(key, "a name is missing. Put a value that holds brackets in quotes.")
    return mapping.value


def _flag(key: ScalarNode) -> str:
    name, dot, fields = key.value.strip().removeprefix("--").partition(".")
    return "--" + name.lower().replace("_", "-") + dot + fields


def _flags(settings: list[tuple[ScalarNode, Node]], actions: Mapping[str, argparse.Action]) -> Iterator[str]:
    seen: list[tuple[list[str], ScalarNode]] = []
    dotted: dict[str, dict[str, Any]] = {}
    for key, value in settings:
        flag, *fields = _flag(key).split(".")
        if flag not in actions or flag in ("--config", "--help"):
            near = difflib.get_close_matches(flag, actions.keys() - {flag}, n=1, cutoff=0.8)
            fix = f"Did you mean {near[0][2:]}?" if near else "`vllm serve --help=all` lists them."
            raise _Fault(key, f"{key.value[:60]!r} is not a flag that a file can set. {fix}")
        place = [actions[flag].dest, *fields]
        for other, first in seen:
            if all(ours == theirs for ours, theirs in zip(place, other, strict=False)):
                raise _Fault(key, f"{flag[2:]} is also set on line {first.start_mark.line + 1}. Keep one.")
        seen.append((place, key))
        if not fields:
            yield from _words(flag, value, actions)
            continue
        inner = dotted.setdefault(flag, {})
        for field in fields[:-1]:
            inner = inner.setdefault(field, {})
        inner[fields[-1]] = _as_json(flag, value)
    yield from (f"{flag}={json.dumps(value)}" for flag, value in dotted.items())


def _words(flag: str, node: Node, actions: Mapping[str, argparse.Action]) -> list[str]:
    action = actions[flag]
    if isinstance(node, ScalarNode):
        text = _text(flag, node)
        if action.nargs == 0 or (action.nargs == "?" and text.lower() in _SWITCH):
            return _switch(flag, node, actions)
        return [flag, text] if flag == "--model" else [f"{flag}={text}"]  # vLLM looks for the word --model
    may_take_json = action.nargs is None and action.type not in (None, str, str.lower)
    if action.type is json.loads or (may_take_json and isinstance(node, MappingNode)):
        return [f"{flag}={json.dumps(_as_json(flag, node))}"]
    is_repeated = isinstance(action, argparse._AppendAction)
    if isinstance(node, MappingNode) or not (action.nargs not in (None, 0, "?") or is_repeated or flag in _WITH_COMMAS):
        raise _Fault(node, f"{flag[2:]} takes one value. If the brackets, colon or dash are part of it, use quotes.")
    if not node.value:
        raise _Fault(node, f"{flag[2:]} is an empty list. Fill it, or remove it.")
    items = [_text(flag, item) for item in node.value]
    if flag in _WITH_COMMAS:
        return [f"{flag}={', '.join(items)}"]
    if is_repeated or len(items) == 1:
        return [f"{flag}={item}" for item in items]
    if any(item.startswith("-") for item in items):
        raise _Fault(node, f"one of {flag[2:]}'s values starts with a dash, as only a lone value may.")
    return [flag, *items]


def _text(flag: str, node: Node) -> str:
    if not isinstance(node, ScalarNode):
        raise _Fault(node, f"{flag[2:]} takes a list of plain values. Put one that holds brackets or `: ` in quotes.")
    text = node.value if node.style else node.value.strip()
    if not text.strip() or (not node.style and text.lower() in _NOTHING):
        raise _Fault(node, f"{flag[2:]} has no value. Give it one, or remove it. A # starts a comment.")
    if re.fullmatch(r"\$\{\w+\}|\$[A-Z_]+", text):
        raise _Fault(node, f"{flag[2:]} is {text[:60]}, but a file has no variables. Write the value, or use the flag.")
    if "\0" in text:
        raise _Fault(node, f"{flag[2:]} holds a zero byte. Use single quotes around a value with backslashes.")
    return os.path.expanduser(text) if text.startswith("~/") and flag != "--api-key" else text


def _switch(flag: str, node: ScalarNode, actions: Mapping[str, argparse.Action]) -> list[str]:
    is_on = _SWITCH.get(node.value.strip().lower())
    if is_on is None:
        raise _Fault(node, f"{flag[2:]} is a switch. Write true or false.")
    if is_on:
        return [flag]
    negatives = getattr(actions[flag], "negative_option_strings", ())
    twins = [other for other, action in actions.items() if action is actions[flag] and other.startswith("--")]
    return [twin for twin in twins if (twin in negatives) != (flag in negatives)][:1]  # with none, it is off already


def _as_json(flag: str, node: Node) -> Any:
    if isinstance(node, SequenceNode):
        return [_as_json(flag, item) for item in node.value]
    if isinstance(node, MappingNode):
        fields = {}
        for key, value in _pairs(node):
            if key.value in fields:
                raise _Fault(key, f"{flag[2:]} has {key.value[:60]!r} twice. Keep one.")
            if node.flow_style and value.value == "" and not value.style:  # type: ignore[attr-defined]
                raise _Fault(
                    key, f"{key.value[:60]!r} has no value. Write decimals with a point, and `: ` after a name."
                )
            fields[key.value] = _as_json(flag, value)
        return fields
    text = node.value
    if node.style:  # type: ignore[attr-defined]
        return text
    if _NUMBER.fullmatch(text) and len(text) < 100:
        return int(text) if text.lstrip("-").isdigit() else float(text)
    if re.fullmatch(r"-?\d+,\d+", text) and flag != "--additional-config":  # where it may be two cards
        raise _Fault(node, f"{text[:60]!r} is ambiguous. Write decimals with a point, and a list in brackets.")
    return None if text.lower() in _NOTHING else _SWITCH.get(text.lower(), text)
