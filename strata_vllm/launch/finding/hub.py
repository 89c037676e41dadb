"""Which of a repository's files make a model, its draft or its tower. Only their headers are fetched to tell."""

import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from strata_vllm.errors import StrataError
from strata_vllm.formats.gguf.kinds import is_draft_only
from strata_vllm.formats.gguf.names import (
    MAX_LISTED,
    draft_bulk,
    first_shards,
    how_to_join,
    is_named_as_draft,
    is_named_as_tower,
    list_quants,
    pieces_by_whole,
    quant_matches,
    tower_rank,
)
from strata_vllm.formats.gguf.shards import Shards, hold_shards, read_shards, require_shards, shard_names
from strata_vllm.formats.hub import HubError, Repository
from strata_vllm.formats.quoting import quote_all
from strata_vllm.formats.safetensors import INDEX, weight_files
from strata_vllm.launch.finding.choosing import Sorting
from strata_vllm.models.common.checkpoint import Checkpoint, describe_gguf
from strata_vllm.models.common.gguf_draft import read_draft
from strata_vllm.models.common.gguf_model import GgufModel, open_gguf, read_gguf
from strata_vllm.models.common.safetensors_model import open_safetensors, read_config
from strata_vllm.models.common.tower import read_gguf_tower

logger = logging.getLogger(f"vllm.{__name__}")

MOST_DRAFTS_TRIED = MOST_TOWERS_TRIED = 8
_SMALL_FILES = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".py")  # config, tokenizer and their code


@dataclass(frozen=True)
class Wanted:
    """Files to download. For a GGUF they are its shards, in order."""

    repository: Repository
    files: list[str]
    preview: Path  # the first shard or the folder, which may be a stand-in

    @property
    def missing_bytes(self) -> int:
        return self.repository.missing_bytes(self.files)

    def download(self) -> Path:
        folder = self.repository.download(self.files)
        return folder if self.preview.is_dir() else folder / self.files[0]


def preview_model(repository: Repository, quant: str | None) -> tuple[Checkpoint, Wanted]:
    return _preview_gguf(repository, quant) if quant else _preview_safetensors(repository)


def download_model(preview: Checkpoint, wanted: Wanted) -> Checkpoint:
    path = wanted.download()
    if path == preview.path:
        return preview
    return describe_gguf(open_gguf(path)) if preview.gguf else open_safetensors(path)


def preview_draft(repository: Repository, quant: str | None, model: GgufModel, is_asked_for: bool) -> Wanted | None:
    """The smallest file that holds only an MTP block, and one that fits the model. A cached one comes first."""
    ggufs, place = first_shards(repository.listing.files), repository.listing.place
    names = [name for name in ggufs if "mtp" in name.lower()] or ggufs * is_asked_for
    if quant:
        names = list(dict.fromkeys(name for matches in quant_matches(ggufs, quant) for name in matches))
    names = sorted(names, key=lambda name: (not is_named_as_draft(name), draft_bulk(name)))[:MOST_DRAFTS_TRIED]
    refusals = []
    for name in dict.fromkeys([*_cached_among(repository, names), *names]):
        try:
            if is_draft_only(shards := read_file_headers(repository, name)):
                read_draft(model, shards)
                return Wanted(repository, shard_names(name), Path(shards.paths[0]))
        except HubError:
            raise
        except StrataError as error:
            refusals.append(error)
    if is_asked_for:
        drafts = [name for name in ggufs if is_named_as_draft(name)]
        if quant and drafts and not refusals:
            raise StrataError(f"--strata-mtp: {place} has no MTP file {quant!r}. Choose from {list_quants(drafts)}.")
        lack = f"{place} has no file that holds only an MTP block. Name a repository that has an mtp-*.gguf."
        raise StrataError(f"--strata-mtp: {refusals[0] if refusals else lack}")
    if refusals:
        logger.warning("A draft is not downloaded. %s", str(refusals[0]).replace(f"{repository.scratch}/", ""))
    return None


def preview_tower(repository: Repository, quant: str | None, model: GgufModel, is_asked_for: bool) -> Wanted | None:
    """An mmproj that fits the model. A cached one comes first."""
    names = sorted(filter(is_named_as_tower, first_shards(repository.listing.files)), key=tower_rank)
    names = (next(quant_matches(names, quant), []) if quant else names)[:MOST_TOWERS_TRIED]
    refusals = []
    for name in dict.fromkeys([*_cached_among(repository, names), *names]):
        try:
            tower = read_gguf_tower(model, read_file_headers(repository, name))
            return Wanted(repository, shard_names(name), Path(tower.paths[0]))
        except HubError:
            raise
        except StrataError as error:
            refusals.append(str(error).replace(f"{repository.scratch}/", ""))
    if is_asked_for:
        lack = f"{repository.listing.place} has no {'such ' * bool(quant)}mmproj file. Name a repository that has one."
        raise StrataError(f"--strata-mmproj: {refusals[0] if refusals else lack}")
    if refusals:
        logger.warning("A tower is not downloaded. %s", refusals[0])
    return None


def _preview_gguf(repository: Repository, quant: str) -> tuple[Checkpoint, Wanted]:
    files, place = repository.listing.files, repository.listing.place
    ggufs, sorting = first_shards(files), Sorting(partial(read_file_headers, repository))
    for matches in quant_matches(ggufs, quant):
        models = sorting.models_among(_cached_among(repository, matches)) or sorting.models_among(matches)
        sorting.raise_hub_failure()
        if len(models) > 1:
            raise StrataError(
                f"{quant!r} matches {len(models)} models in {place}: {quote_all(models, MAX_LISTED)}. "
                "Put one of these file names after the colon."
            )
        for name, shards in models.items():
            checkpoint = describe_gguf(read_gguf(shards))
            return checkpoint, Wanted(repository, shard_names(name), checkpoint.path)
    if refusal := sorting.likeliest_refusal():
        raise refusal
    pieces = pieces_by_whole(files)
    for whole, *_ in quant_matches(list(pieces), quant):
        raise StrataError(
            f"{place} has {quant!r} only cut into pieces, which are not GGUF shards. Download them with `hf download`. "
            f"{how_to_join(whole, pieces[whole])}"
        )
    if not ggufs and not pieces:
        raise StrataError(f"{place} has no GGUF model. For its safetensors, leave out {':' + quant!r}.")
    raise StrataError(f"{place} has no quant {quant!r}. Choose from {list_quants([*ggufs, *pieces])}.")


def _preview_safetensors(repository: Repository) -> tuple[Checkpoint, Wanted]:
    files, place = repository.listing.files, repository.listing.place
    top_level = [file for file in files if "/" not in file]
    if not has_safetensors(files):
        if ggufs := [*first_shards(files), *pieces_by_whole(files)]:
            raise StrataError(f"{place} holds GGUF files. Give {repository.id}:QUANT, from {list_quants(ggufs)}.")
        raise StrataError(f"{place} has no safetensors and no GGUF model. Choose a repository that has one of them.")
    if "config.json" not in files:
        raise StrataError(f"{place} has no config.json. Choose a repository with a whole Hugging Face model.")
    described = ["config.json", *[INDEX] * (INDEX in files)]
    folder = repository.preview(described)
    read_config(folder / "config.json", place)
    weights = weight_files(folder, top_level, place)
    checkpoint = open_safetensors(repository.preview(described + weights))
    small = [file for file in top_level if file.endswith(_SMALL_FILES)]
    small += [file for file in files if file.startswith("additional_chat_templates/")]
    return checkpoint, Wanted(repository, small + weights, checkpoint.path)


def has_safetensors(files: list[str]) -> bool:
    return any(file.endswith(".safetensors") and "/" not in file for file in files)


def read_file_headers(repository: Repository, name: str) -> Shards:
    require_shards(shard_names(name), repository.listing.files.__contains__, repository.listing.place)
    return read_shards(hold_shards(repository.preview(shard_names(name)) / name))


def _cached_among(repository: Repository, names: list[str]) -> list[str]:
    whole = [name for name in names if set(shard_names(name)) <= set(repository.listing.files)]
    repository.missing_bytes([shard for name in whole for shard in shard_names(name)])  # one request for them all
    return [name for name in whole if not repository.missing_bytes(shard_names(name))]
