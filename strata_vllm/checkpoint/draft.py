"""Finding a model's MTP block: inside it, beside it, or where the user says."""

import logging
import os
from dataclasses import replace
from pathlib import Path

from strata_vllm.checkpoint.description import Checkpoint, Draft
from strata_vllm.checkpoint.gguf_names import draft_files
from strata_vllm.checkpoint.locate import open_checkpoint
from strata_vllm.checkpoint.safetensors_folder import describe_safetensors_draft
from strata_vllm.errors import StrataError
from strata_vllm.gguf import GgufModel
from strata_vllm.gguf.draft import DRAFT_ARCHITECTURES, open_draft
from strata_vllm.gguf.shards import hold_shards
from strata_vllm.held_files import HeldPath

logger = logging.getLogger(f"vllm.{__name__}")


def find_draft(model_path: Path, setting: str) -> Path | None:
    """The file or folder with the model's MTP block. `setting` is --strata-mtp: auto, off or a path."""
    draft = with_draft(open_checkpoint(str(model_path)), setting).draft
    return draft.path if draft else None


def with_draft(checkpoint: Checkpoint, setting: str) -> Checkpoint:
    """The checkpoint with the draft that `setting` chooses, if any, counted in its sizes."""
    if setting == "off":
        return checkpoint
    draft = _search(checkpoint) if setting == "auto" else _open(checkpoint, Path(setting))
    return counting(checkpoint, draft)


def counting(checkpoint: Checkpoint, draft: Draft | None) -> Checkpoint:
    if draft is None:
        return checkpoint
    return replace(
        checkpoint,
        draft=draft,
        dense_bytes=checkpoint.dense_bytes + draft.dense_bytes,
        expert_bytes=checkpoint.expert_bytes + draft.expert_bytes,
    )


def _search(checkpoint: Checkpoint) -> Draft | None:
    if not checkpoint.gguf:
        return describe_safetensors_draft(checkpoint)
    if checkpoint.gguf.architecture not in DRAFT_ARCHITECTURES:
        return None
    for path in [checkpoint.path] * bool(checkpoint.gguf.mtp) + _files_near(checkpoint.path):
        try:
            return _describe_gguf(checkpoint.gguf, path)
        except StrataError as error:  # one folder often holds several models
            logger.warning("A draft is left unused. %s", error)
    return None


def _files_near(model: Path) -> list[Path]:
    """Repositories keep each quant in a folder, beside MTP/. The model's namesake is first, and then the smallest."""
    folders = [model.parent, *model.parent.glob("[Mm][Tt][Pp]"), *model.parent.parent.glob("[Mm][Tt][Pp]")]
    found = [Path(name) for folder in folders for name in draft_files(map(str, folder.glob("*")))]
    existing = (path for path in found if path.is_file())
    return sorted(existing, key=lambda path: (path.name[4:] != model.name, path.stat().st_size, path))


def _open(checkpoint: Checkpoint, path: Path) -> Draft:
    if not os.path.exists(path):
        raise StrataError(f"--strata-mtp: there is no file {path}. Write auto, off, or the path of an mtp-*.gguf file.")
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


def describe_gguf_draft(model: GgufModel, files: tuple[HeldPath, ...]) -> Draft:
    gguf = open_draft(model, files)
    dense_bytes = sum(weight.loaded_bytes for weight in gguf.dense.values())
    return Draft(Path(files[0]), gguf, dense_bytes, gguf.experts.num_bytes)
