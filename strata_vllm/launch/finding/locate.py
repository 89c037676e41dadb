"""Which form of MODEL was given, and where its files, its draft's and its tower's are."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from strata_vllm.errors import StrataError
from strata_vllm.formats.hub import HubError, Repository
from strata_vllm.launch.finding.hub import Wanted, download_model, preview_draft, preview_model, preview_tower
from strata_vllm.launch.finding.local import open_local
from strata_vllm.models.common.checkpoint import Checkpoint

_HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?::(?P<quant>.+))?")


@dataclass(frozen=True)
class Preview:
    """The checkpoint's files, and its fetched draft and tower, may be stand-ins that hold only their headers."""

    checkpoint: Checkpoint
    model: Wanted | None  # None if it is not from the hub
    draft: Wanted | None
    tower: Wanted | None = None


def open_checkpoint(
    model: str,
    *,
    mtp: str = "off",
    mmproj: str = "off",
    revision: str | None = None,
    token: str | bool | None = None,
    download_dir: str | None = None,
    check: Callable[[Checkpoint], object] = lambda checkpoint: None,
) -> Checkpoint:
    """Find MODEL, download it if need be, and check its headers. Raises StrataError if Strata cannot serve it.

    `mtp` and `mmproj` are Strata's flags, for the draft and the tower to download. Before any download, `check` may
    refuse the model by its headers.
    """
    with previewing(model, mtp, revision, token, download_dir, mmproj) as preview:
        checkpoint, parts = preview.checkpoint, list(filter(None, (preview.model, preview.draft, preview.tower)))
        if missing_bytes := sum(part.missing_bytes for part in parts):
            parts[0].repository.require_room(missing_bytes)
            check(checkpoint)
        checkpoint = download_model(checkpoint, preview.model) if preview.model else checkpoint
        draft, tower = (part.download() if part else None for part in (preview.draft, preview.tower))
        return replace(checkpoint, fetched_draft=draft, fetched_tower=tower)


@contextmanager
def previewing(
    model: str,
    mtp: str,
    revision: str | None = None,
    token: str | bool | None = None,
    download_dir: str | None = None,
    mmproj: str = "off",
) -> Iterator[Preview]:
    """Nothing is downloaded but headers."""
    local = open_local(Path(os.path.expanduser(model)).absolute()) if model else None
    if local and not hub_name(mtp) and not hub_name(mmproj):
        yield Preview(local, None, None)
        return
    with tempfile.TemporaryDirectory(prefix="strata-headers-") as scratch:
        repository = partial(Repository, token=token, cache_dir=download_dir, scratch=Path(scratch))
        with _without_scratch(scratch):
            checkpoint, wanted = (
                (local, None) if local else _preview_model(model, partial(repository, revision=revision))
            )
            draft = _preview_draft(checkpoint, wanted, mtp, partial(repository, revision=None))
            tower = _preview_tower(checkpoint, wanted, mmproj, partial(repository, revision=None))
            draft_path, tower_path = (part.preview if part else None for part in (draft, tower))
            yield Preview(replace(checkpoint, fetched_draft=draft_path, fetched_tower=tower_path), wanted, draft, tower)


def preview_in(repository: Repository, file: str, mtp: str) -> Checkpoint:
    """The same of one GGUF, in a repository that is open."""
    with _without_scratch(repository.scratch):
        checkpoint, wanted = preview_model(repository, file)
        draft = _preview_draft(
            checkpoint,
            wanted,
            mtp,
            partial(Repository, revision=None, token=None, cache_dir=None, scratch=repository.scratch),
        )
    return replace(checkpoint, fetched_draft=draft.preview if draft else None)


@contextmanager
def _without_scratch(scratch: str | Path) -> Iterator[None]:
    """Messages name a stand-in as the repository does."""
    try:
        yield
    except StrataError as error:
        raise (HubError if isinstance(error, HubError) else StrataError)(
            str(error).replace(f"{scratch}/", "")
        ) from error


def hub_name(text: str) -> re.Match[str] | None:
    """A path that exists wins over a repository of the same name."""
    match = _HUB_NAME.fullmatch(text)
    is_file_name = match and not match["quant"] and text.lower().endswith(".gguf")
    return None if is_file_name or os.path.exists(text) else match


def _preview_model(model: str, repository: Callable[[str], Repository]) -> tuple[Checkpoint, Wanted]:
    if match := hub_name(model):
        return preview_model(repository(match["repo"]), match["quant"])
    raise StrataError(
        f"There is no file or folder {model!r}. Give a .gguf file, a model's folder, "
        "or a Hugging Face repository as owner/repo or owner/repo:QUANT."
    )


def _preview_draft(
    checkpoint: Checkpoint, model: Wanted | None, mtp: str, repository: Callable[[str], Repository]
) -> Wanted | None:
    gguf, match = checkpoint.gguf, hub_name(mtp)
    if not gguf or not gguf.family.has_draft:
        return None
    if match:
        return preview_draft(_named(match["repo"], model, repository), match["quant"], gguf, is_asked_for=True)
    if model and mtp == "auto" and not gguf.mtp:
        return preview_draft(model.repository, None, gguf, is_asked_for=False)
    return None


def _preview_tower(
    checkpoint: Checkpoint, model: Wanted | None, mmproj: str, repository: Callable[[str], Repository]
) -> Wanted | None:
    if not (checkpoint.gguf and checkpoint.family.sight):
        return None
    if match := hub_name(mmproj):
        source = _named(match["repo"], model, repository)
        return preview_tower(source, match["quant"], checkpoint.gguf, is_asked_for=True)
    if model and mmproj == "auto":
        return preview_tower(model.repository, None, checkpoint.gguf, is_asked_for=False)
    return None


def _named(name: str, model: Wanted | None, repository: Callable[[str], Repository]) -> Repository:
    """The model's own is of its revision."""
    return model.repository if model and model.repository.id == name else repository(name)
