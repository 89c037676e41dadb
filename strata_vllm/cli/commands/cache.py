"""List or clear the conversations that --strata-disk-cache has saved."""

import argparse
import json
from collections import defaultdict
from datetime import datetime
from pathlib import Path

from strata_placement.sizes import format_size
from strata_vllm.conversations.entries import DESCRIPTION, FOLDER, end_of
from strata_vllm.conversations.space import Held, Space
from strata_vllm.errors import StrataError
from strata_vllm.launch.settings import Settings


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", type=str.lower, choices=["list", "clear"], default="list")
    parser.add_argument("ids", nargs="*", type=str.lower, metavar="ID", help="From the list. Without one, all.")
    parser.add_argument("--strata-state-dir", metavar="FOLDER", help="As the server was given it.")


def run(args: argparse.Namespace) -> None:
    space = Space(Settings.parse({"state_dir": args.strata_state_dir}).state_dir / FOLDER)
    try:
        if not (models := _by_model(space, args.ids)):
            print(f"No conversations are saved in {space.folder}.")
        elif args.action == "list":
            _show(models, space.folder)
        else:
            _clear(space, args.ids)
    except OSError as error:
        raise StrataError(f"{error}. Run it as the user who runs the server, on a disk that is writable.") from error


def _by_model(space: Space, ids: list[str]) -> dict[Path, list[Held]]:
    if space.folder.exists():
        next(space.folder.iterdir(), None)  # to a server, a folder that cannot be read is only empty
    models = defaultdict(list)
    for held in space.spans():
        models[held.path.parent].append(held)
    if unknown := set(ids) - {model.name for model in models}:
        raise StrataError(f"{space.folder} has no id {min(unknown)!r}. `strata cache list` shows those that it has.")
    return {model: spans for model, spans in models.items() if not ids or model.name in ids}


def _show(models: dict[Path, list[Held]], folder: Path) -> None:
    row = "{:<16}  {:>10}  {:>14}  {:<16}  {}".format
    print(row("ID", "Size", "Longest prefix", "Last used", "Model"))
    for model, spans in sorted(models.items(), key=lambda item: -item[1][-1].used_at):
        longest, used_at = max(end_of(held.path.name) or 0 for held in spans), spans[-1].used_at / 1e9
        when = f"{datetime.fromtimestamp(used_at):%Y-%m-%d %H:%M}"
        print(row(model.name, _size({model: spans}), f"{longest:,}", when, _describe(model)))
    print(f"{_size(models)} in {folder}")


def _clear(space: Space, ids: list[str]) -> None:
    with space.locked():
        models = _by_model(space, ids)
        for spans in models.values():
            for held in spans:
                space.remove(held.path)
    print(f"Cleared {_size(models)} from {space.folder}.")


def _size(models: dict[Path, list[Held]]) -> str:
    return format_size(sum(held.num_bytes for spans in models.values() for held in spans))


def _describe(model: Path) -> str:
    try:
        description = json.loads((model / DESCRIPTION).read_bytes())
        return f"{description['model']!r}, KV {description['kv_cache_dtype']!r}"
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return "unknown"
