"""A model in a file or a folder of this machine."""

import os
from pathlib import Path

from strata_vllm.errors import StrataError
from strata_vllm.formats.gguf.names import first_shards, how_to_join, pieces_by_whole
from strata_vllm.formats.gguf.shards import hold_shards, read_shards
from strata_vllm.formats.quoting import quote_all
from strata_vllm.launch.finding.choosing import Sorting
from strata_vllm.models.common.checkpoint import Checkpoint, describe_gguf
from strata_vllm.models.common.gguf_model import open_gguf, read_gguf
from strata_vllm.models.common.safetensors_model import open_safetensors


def open_local(path: Path) -> Checkpoint | None:
    """None if there is no such file or folder."""
    try:
        if path.is_dir():
            return _open_folder(path)
        if path.is_file():
            return _open_file(path)
        if path.parent.is_dir():
            _refuse_pieces([str(each) for each in path.parent.iterdir() if each.name.startswith(path.name)], path)
    except OSError as error:
        raise StrataError(f"Cannot read {error.filename or path}: {error.strerror}. Check its permissions.") from error
    return None


def _open_file(path: Path) -> Checkpoint:
    if path.suffix.lower() in (".safetensors", ".json"):
        raise StrataError(f"{path} is one file of a Hugging Face model. Give its folder, {path.parent}.")
    try:
        return describe_gguf(open_gguf(path))
    except StrataError:
        if pieces_by_whole([path.name]):
            _refuse_pieces([str(each) for each in path.parent.iterdir()], path)
        raise


def _open_folder(folder: Path) -> Checkpoint:
    if any(name.endswith((".safetensors", ".safetensors.index.json")) for name in os.listdir(folder)):
        return open_safetensors(folder)
    # Downloads keep the subfolder that a repository gives each quant.
    files = [path for path in [*folder.glob("*"), *folder.glob("*/*")] if path.is_file()]
    sorting = Sorting(lambda name: read_shards(hold_shards(folder / name)))
    models = sorting.models_among(first_shards(str(path.relative_to(folder)) for path in files))
    if len(models) > 1:
        raise StrataError(f"{folder} holds {len(models)} GGUF models: {quote_all(models, 20)}. Give the path of one.")
    for shards in models.values():
        sorting.warn_of_unreadable()
        return describe_gguf(read_gguf(shards))
    _refuse_pieces(list(map(str, files)))
    raise sorting.likeliest_refusal() or StrataError(
        f"{folder} holds no safetensors and no GGUF model. Give a folder that does, or a .gguf file."
    )


def _refuse_pieces(files: list[str], meant: Path | None = None) -> None:
    for whole, pieces in pieces_by_whole(files).items():
        if meant is None or str(meant) in (whole, *pieces):
            raise StrataError(
                f"{Path(whole).name!r} is cut into pieces, which are not GGUF shards. {how_to_join(whole, pieces)}"
            )
