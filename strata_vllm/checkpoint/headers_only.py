"""A checkpoint to plan for. Of a repository's files that are not cached, only the headers are fetched."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub

from strata_vllm.checkpoint import locate
from strata_vllm.checkpoint.description import Checkpoint
from strata_vllm.checkpoint.hub import Repository, fetch_draft, fetch_gguf, fetch_safetensors
from strata_vllm.errors import StrataError
from strata_vllm.gguf.draft import DRAFT_ARCHITECTURES

# A GGUF header does not state its length. One of 250,000 tokens takes about 11 MiB.
GGUF_HEADER_BYTES = 32 << 20
LARGEST_HEADER = 100_000_000  # safetensors' own limit
NUM_CONNECTIONS = 8


def open_headers(model: str, scratch: Path, wants_draft: bool) -> Checkpoint:
    """The checkpoint's files may be sparse stand-ins in the empty folder `scratch`, so its weights must not be read."""
    match = locate.HUB_NAME.fullmatch(model)
    if not match or os.path.exists(model) or (not match["quant"] and model.lower().endswith(".gguf")):
        return locate.open_checkpoint(model)
    repository = _Headers(match["repo"], None, None, None, scratch / match["repo"])
    if not match["quant"]:
        return locate.open_checkpoint(str(fetch_safetensors(repository)))
    checkpoint = locate.open_checkpoint(str(fetch_gguf(repository, match["quant"])))
    gguf = checkpoint.gguf
    if wants_draft and gguf and gguf.architecture in DRAFT_ARCHITECTURES and not gguf.mtp:
        fetch_draft(repository)
    return checkpoint


@dataclass(frozen=True)
class _Headers(Repository):
    folder: Path

    def download(self, files: list[str]) -> Path:
        wanted = [
            file for file in files if file.lower().endswith((".gguf", ".safetensors", "config.json", "index.json"))
        ]
        with self._explained(), ThreadPoolExecutor(NUM_CONNECTIONS) as pool:
            list(pool.map(self._stand_in, wanted))
        return self.folder

    def _stand_in(self, file: str) -> None:
        path = self.folder / file
        if not Path(os.path.normpath(path)).is_relative_to(self.folder):
            raise StrataError(f"{self.id} lists a file outside itself, {file!r}. Choose another repository.")
        if path.exists():
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(cached := huggingface_hub.try_to_load_from_cache(self.id, file), str):
            path.symlink_to(cached)
            return
        with huggingface_hub.HfFileSystem().open(f"{self.id}/{file}", "rb", cache_type="none") as remote:
            if file.endswith(".safetensors"):  # it starts with the length of its header
                start = remote.read(8)
                start += remote.read(min(int.from_bytes(start, "little"), LARGEST_HEADER))
            else:
                start = remote.read(GGUF_HEADER_BYTES)
            path.write_bytes(start)
            os.truncate(path, remote.size)
