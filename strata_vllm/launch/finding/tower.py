"""Finding a model's vision tower: in its safetensors, beside its GGUF, or where the user says."""

import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from strata_vllm.errors import StrataError
from strata_vllm.formats.gguf.names import first_shards, is_named_as_quant, is_named_as_tower, tower_rank
from strata_vllm.formats.gguf.shards import hold_shards, read_shards
from strata_vllm.formats.quoting import quote
from strata_vllm.launch.finding.locate import hub_name
from strata_vllm.models.common.checkpoint import Checkpoint
from strata_vllm.models.common.gguf_model import GgufModel
from strata_vllm.models.common.tower import Tower, read_gguf_tower, read_safetensors_tower

logger = logging.getLogger(f"vllm.{__name__}")


def with_tower(checkpoint: Checkpoint, setting: str, most_tokens: int) -> Checkpoint:
    """The checkpoint with the tower that `setting` chooses, if any."""
    if setting == "off":
        return checkpoint
    tower = _search(checkpoint) if setting == "auto" else _open(checkpoint, setting)
    return replace(checkpoint, tower=replace(tower, most_tokens=most_tokens)) if tower else checkpoint


def _search(checkpoint: Checkpoint) -> Tower | None:
    if not checkpoint.family.sight:
        return None
    if checkpoint.gguf:
        return _choose(checkpoint.gguf, _candidates(checkpoint), checkpoint.fetched_tower)
    try:
        return read_safetensors_tower(checkpoint.files, checkpoint.spec.hidden_size)
    except StrataError as error:
        logger.warning("The tower is left unused, so pictures are refused. %s", error)
        return None


def _candidates(checkpoint: Checkpoint) -> Iterator[Path]:
    """Repositories keep a large quant in a folder named after it, and the tower above that."""
    if checkpoint.fetched_tower:
        yield checkpoint.fetched_tower
    folder = checkpoint.path.parent
    for place in (folder, *[folder.parent] * is_named_as_quant(folder.name)):
        names = filter(is_named_as_tower, first_shards(map(str, place.glob("*"))))
        paths = (path for path in map(Path, sorted(names, key=tower_rank)) if path.is_file())
        yield from (path for path in paths if path not in (*checkpoint.files, checkpoint.fetched_tower))


def _choose(model: GgufModel, paths: Iterator[Path], published: Path | None) -> Tower | None:
    """One folder often holds several models, and another's tower may have the right width. Its name tells."""
    own_name, others = _name_in(model.metadata), dict[str, Tower]()
    for path in paths:
        try:
            tower = read_gguf_tower(model, shards := read_shards(hold_shards(path)))
        except StrataError as error:
            logger.warning("A tower is left unused. %s", error)
            continue
        if path == published or _name_in(shards.metadata) == own_name:
            return tower
        others.setdefault(_name_in(shards.metadata), tower)
    if len(others) > 1:
        found = " and ".join(str(tower.paths[0]) for tower in others.values())
        logger.warning("%s are towers of different models, so none is used. Name one with --strata-mmproj.", found)
        return None
    for name, tower in others.items():
        logger.warning(
            "%s calls its model %s, not %s. If it is another model's tower, add --strata-mmproj off.",
            tower.paths[0], quote(name), quote(own_name),
        )  # fmt: skip
    return next(iter(others.values()), None)


def _name_in(metadata: dict[str, object]) -> str:
    return "".join(filter(str.isalnum, str(metadata.get("general.name", "")))).lower()


def _open(checkpoint: Checkpoint, setting: str) -> Tower:
    if not checkpoint.family.sight:
        raise StrataError(f"--strata-mmproj: Strata reads no pictures for {checkpoint.path}. Leave the flag out.")
    if not checkpoint.gguf:
        raise StrataError("--strata-mmproj: a safetensors model uses its own tower. Leave the flag out.")
    path = checkpoint.fetched_tower if hub_name(setting) else Path(os.path.expanduser(setting)).absolute()
    if not (path and path.is_file()):
        raise StrataError(
            f"--strata-mmproj: there is no file {path}. "
            "Write auto, off, the path of an mmproj-*.gguf file, or a repository as owner/repo or owner/repo:QUANT."
        )
    return read_gguf_tower(checkpoint.gguf, read_shards(hold_shards(path)))
