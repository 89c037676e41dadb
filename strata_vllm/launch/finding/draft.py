"""Finding a model's MTP block: inside it, beside it, or where the user says."""

import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from strata_vllm.errors import StrataError
from strata_vllm.formats.gguf.header import count_tensors
from strata_vllm.formats.gguf.kinds import is_draft_only
from strata_vllm.formats.gguf.names import first_shards, is_named_as_draft
from strata_vllm.formats.gguf.shards import hold_shards, read_shards
from strata_vllm.launch.finding.locate import hub_name
from strata_vllm.models.common.checkpoint import Checkpoint, Draft, describe_gguf_draft
from strata_vllm.models.common.family import gguf_families
from strata_vllm.models.common.gguf_model import GgufModel
from strata_vllm.models.common.safetensors_model import describe_safetensors_draft

logger = logging.getLogger(f"vllm.{__name__}")

MOST_DRAFT_TENSORS = 64  # a block has about 35, and a model hundreds


def with_draft(checkpoint: Checkpoint, setting: str) -> Checkpoint:
    """The checkpoint with the draft that `setting` chooses, if any."""
    if setting == "off":
        return checkpoint
    return replace(checkpoint, draft=_search(checkpoint) if setting == "auto" else _open(checkpoint, setting))


def where_to_get_one(checkpoint: Checkpoint) -> str | None:
    """None if this kind of model takes no draft from another file."""
    if not (checkpoint.gguf and checkpoint.gguf.family.published_draft):
        return None
    model, repository = checkpoint.gguf.family.published_draft
    return (
        "Put the model's mtp-*.gguf beside it, or name a repository that has one. "
        f"For {model} and models made from it, add --strata-mtp {repository}"
    )


def _search(checkpoint: Checkpoint) -> Draft | None:
    if not checkpoint.gguf:
        return describe_safetensors_draft(checkpoint)
    if not checkpoint.family.has_draft:
        return None
    for path in _candidates(checkpoint, checkpoint.gguf):
        try:
            return _describe_gguf(checkpoint.gguf, path)
        except StrataError as error:  # one folder often holds several models
            logger.warning("A draft is left unused. %s", error)
    return None


def _candidates(checkpoint: Checkpoint, model: GgufModel) -> Iterator[Path]:
    if model.mtp:
        yield checkpoint.path
    if checkpoint.fetched_draft:
        yield checkpoint.fetched_draft
    others = (path for path in _files_near(checkpoint.path) if path not in (*model.paths, checkpoint.fetched_draft))
    yield from (path for path in others if is_named_as_draft(path.name) or _holds_only_a_draft(path))


def _files_near(model: Path) -> list[Path]:
    """Repositories keep each quant in a folder, and drafts above those or in MTP/. The model's namesake is first."""
    above = model.parent.parent
    folders = dict.fromkeys([model.parent, *model.parent.glob("[Mm][Tt][Pp]"), *above.glob("[Mm][Tt][Pp]"), above])
    found = [Path(name) for folder in folders for name in first_shards(map(str, folder.glob("*")))]

    def rank(path: Path) -> tuple[bool, bool, bool, int, Path]:
        is_above = path.parent == above
        return path.name[4:] != model.name, not is_named_as_draft(path.name), is_above, path.stat().st_size, path

    return sorted(filter(os.path.isfile, found), key=rank)


def _holds_only_a_draft(path: Path) -> bool:
    with suppress(StrataError):
        return 0 < count_tensors(path) <= MOST_DRAFT_TENSORS and is_draft_only(read_shards(hold_shards(path)))
    return False


def _open(checkpoint: Checkpoint, setting: str) -> Draft:
    path = Path(os.path.expanduser(setting)).absolute()
    if hub_name(setting):
        if not (checkpoint.gguf and checkpoint.fetched_draft):
            kinds = " or ".join(name for name, family in gguf_families().items() if family.has_draft)
            raise StrataError(f"--strata-mtp: only a GGUF of {kinds} takes a repository's draft. Leave the flag out.")
        path = checkpoint.fetched_draft
    if not os.path.exists(path):
        raise StrataError(
            f"--strata-mtp: there is no file {path}. "
            "Write auto, off, the path of an mtp-*.gguf file, or a repository as owner/repo or owner/repo:QUANT."
        )
    if checkpoint.gguf and path.is_file():
        return _describe_gguf(checkpoint.gguf, path)
    if checkpoint.gguf:
        raise StrataError(f"--strata-mtp: {path} is a folder. A GGUF model's draft is an mtp-*.gguf file.")
    if not path.samefile(checkpoint.path):
        raise StrataError(f"--strata-mtp: a safetensors model drafts with its own MTP block, not {path}. Write auto.")
    if draft := describe_safetensors_draft(checkpoint):
        return draft
    raise StrataError(f"--strata-mtp: {path} holds no MTP block that Strata can run. Leave the flag out.")


def _describe_gguf(model: GgufModel, path: Path) -> Draft:
    return describe_gguf_draft(model, model.paths if path in model.paths else hold_shards(path))
