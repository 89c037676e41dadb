"""Downloads from the Hugging Face hub, smallest files first, so that a refusal costs little."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from strata_vllm.checkpoint.gguf_names import choose_draft, choose_quant, gguf_models, list_quants
from strata_vllm.checkpoint.hf_config import read_config
from strata_vllm.checkpoint.safetensors_folder import weight_files
from strata_vllm.errors import StrataError
from strata_vllm.gguf.config import read_architecture
from strata_vllm.gguf.header import read_header
from strata_vllm.gguf.metadata import Metadata
from strata_vllm.gguf.quoting import quote
from strata_vllm.gguf.shards import require_shards, shard_names

_SMALL_FILES = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".py")  # config, tokenizer and their code


@dataclass(frozen=True)
class Repository:
    id: str
    revision: str | None
    token: str | bool | None
    cache_dir: str | None

    def list_files(self) -> tuple[list[str], str]:
        """The hub's list or, without the hub, the cache's; and how messages should name that place."""
        with self._explained():
            try:
                return huggingface_hub.list_repo_files(self.id, revision=self.revision, token=self.token), self.id
            except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
                raise
            except (errors.OfflineModeIsEnabled, errors.HTTPError):
                folder = self._snapshot(ignore_patterns="*", local_files_only=True)
                files = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
                return files, f"The cached copy of {self.id} (the hub is out of reach)"

    def download(self, files: list[str]) -> Path:
        """The folder in the cache that now holds these files."""
        with self._explained():
            return self._snapshot(allow_patterns=[glob.escape(file) for file in files])

    def _snapshot(self, **options: Any) -> Path:
        options |= {"revision": self.revision, "token": self.token, "cache_dir": self.cache_dir}
        return Path(str(huggingface_hub.snapshot_download(self.id, **options)))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except errors.GatedRepoError as error:
            raise StrataError(f"{self.id} is gated. Accept its terms on Hugging Face and set HF_TOKEN.") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise StrataError(
                f"{self.id} is neither a path nor a Hugging Face repository. "
                "Check the spelling, and set HF_TOKEN if the repository is private."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise StrataError(f"{self.id} has no revision {self.revision!r}. Check --revision.") from error
        except errors.LocalEntryNotFoundError as error:
            raise StrataError(
                f"{self.id} is not a path, is not in the Hugging Face cache, and cannot be fetched from the hub. "
                "Check the spelling, the network and HF_HUB_OFFLINE."
            ) from error
        except (OSError, errors.HTTPError) as error:
            raise StrataError(
                f"Cannot download {self.id}: {quote(str(error))}. Check the network and the room in --download-dir."
            ) from error


def fetch_gguf(repository: Repository, quant: str) -> Path:
    """The first shard of the named quant, with the others beside it."""
    files, place = repository.list_files()
    if not (models := gguf_models(files)):
        raise StrataError(f"{place} has no GGUF model. For its safetensors, leave out {':' + quant!r}.")
    shards = shard_names(choose_quant(models, quant, place))
    require_shards(shards, files.__contains__, place)
    first = repository.download(shards[:1]) / shards[0]
    if len(shards) == 1:
        return first
    read_architecture(Metadata(first, read_header(first).metadata))
    return repository.download(shards) / shards[0]


def fetch_draft(repository: Repository) -> None:
    """Put the repository's MTP file, if it has one, where a search beside the model finds it."""
    if draft := choose_draft(repository.list_files()[0]):
        repository.download(shard_names(draft))


def fetch_safetensors(repository: Repository) -> Path:
    files, place = repository.list_files()
    top_level = [file for file in files if "/" not in file]
    if not any(file.endswith(".safetensors") for file in top_level):
        if models := gguf_models(files):
            raise StrataError(f"{place} holds GGUF files. Give {repository.id}:QUANT, from {list_quants(models)}.")
        raise StrataError(f"{place} has no safetensors and no GGUF model. Choose a repository that has one of them.")
    if "config.json" not in files:
        raise StrataError(f"{place} has no config.json. Choose a repository with a whole Hugging Face model.")
    read_config(repository.download(["config.json"]) / "config.json", place)
    small = [file for file in top_level if file.endswith(_SMALL_FILES)]
    small += [file for file in files if file.startswith("additional_chat_templates/")]
    return repository.download(small + weight_files(repository.download(small), top_level, place))
