"""Which form of MODEL was given, and where its files are."""

import os
import re
from pathlib import Path

from strata_vllm.checkpoint.description import Checkpoint, describe_gguf
from strata_vllm.checkpoint.gguf_names import gguf_models
from strata_vllm.checkpoint.hub import Repository, fetch_draft, fetch_gguf, fetch_safetensors
from strata_vllm.checkpoint.safetensors_folder import open_safetensors
from strata_vllm.errors import StrataError
from strata_vllm.gguf import open_gguf
from strata_vllm.gguf.draft import DRAFT_ARCHITECTURES
from strata_vllm.gguf.quoting import quote_all

HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?::(?P<quant>.+))?")


def open_checkpoint(
    model: str,
    *,
    revision: str | None = None,
    token: str | bool | None = None,
    download_dir: str | None = None,
    downloads_draft: bool = False,
) -> Checkpoint:
    """Find MODEL, download it if need be, and check its headers. Raises StrataError if Strata cannot serve it."""
    path = Path(os.path.expanduser(model)).absolute()
    try:
        if model and path.is_dir():
            return _open_folder(path)
        if path.is_file():
            return _open_file(path)
    except OSError as error:
        raise StrataError(f"Cannot read {error.filename or path}: {error.strerror}. Check its permissions.") from error
    match = HUB_NAME.fullmatch(model)
    if not match or (not match["quant"] and model.lower().endswith(".gguf")):
        raise StrataError(
            f"There is no file or folder {model!r}. Give a .gguf file, a model's folder, "
            "or a Hugging Face repository as owner/repo or owner/repo:QUANT."
        )
    repository = Repository(match["repo"], revision, token, download_dir)
    if match["quant"]:
        gguf = open_gguf(fetch_gguf(repository, match["quant"]))
        if downloads_draft and gguf.architecture in DRAFT_ARCHITECTURES and not gguf.mtp:
            fetch_draft(repository)
        return describe_gguf(gguf)
    return open_safetensors(fetch_safetensors(repository))


def _open_file(path: Path) -> Checkpoint:
    if path.suffix.lower() in (".safetensors", ".json"):
        raise StrataError(f"{path} is one file of a Hugging Face model. Give its folder, {path.parent}.")
    return describe_gguf(open_gguf(path))


def _open_folder(folder: Path) -> Checkpoint:
    names = os.listdir(folder)
    if any(name.endswith((".safetensors", ".safetensors.index.json")) for name in names):
        return open_safetensors(folder)
    # Downloads keep the subfolder that a repository gives each quant.
    models = gguf_models(str(path.relative_to(folder)) for path in [*folder.glob("*"), *folder.glob("*/*")])
    if not models:
        raise StrataError(f"{folder} holds no safetensors and no GGUF model. Give a folder that does, or a .gguf file.")
    if len(models) > 1:
        raise StrataError(f"{folder} holds {len(models)} GGUF models: {quote_all(models, 20)}. Give the path of one.")
    return describe_gguf(open_gguf(folder / models[0]))
