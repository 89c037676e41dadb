"""What must be the same on every node. vLLM compares nothing, and stages that differ give wrong answers."""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import fields
from importlib.metadata import version
from importlib.util import find_spec
from itertools import zip_longest
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from transformers.utils import cached_file
from vllm.engine.arg_utils import EngineArgs

from strata_vllm.errors import StrataError
from strata_vllm.formats.digest import sampled_digest
from strata_vllm.formats.quoting import quote
from strata_vllm.launch.settings import Settings
from strata_vllm.models.common.checkpoint import Checkpoint

_PACKAGES = ("strata_vllm", "strata_kernels", "strata_placement", "strata_patches")
_SHARED_SETTINGS = ("split", "gpu_order", "workload", "cpu_share", "draft_tokens", "draft_min_p", "picture_tokens")
# The other nodes take these from the first.
ADOPTED_ARGUMENTS = ("reasoning_parser", "reasoning_config", "tokenizer_mode", "disable_log_stats")
# Where a node finds its files, its own hardware, and what only the first one's API server reads.
_OWN_ARGUMENTS = re.compile(
    "model|revision|download_dir|hf_token|safetensors_.*|node_rank|master_addr|distributed_timeout_seconds|numa_.*|"
    "additional_config|served_model_name|tokenizer|tokenizer_revision|reasoning_parser_plugin|.*generation_config|"
    "mm_.*|logging_config|log_level|shutdown_timeout"
)
_TOKENIZER_FILES = (
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json",
    "merges.txt", "tokenizer.model", "tiktoken.model", "tekken.json",
)  # fmt: skip
_SAME_SOFTWARE = "Install the same on every machine."

File = tuple[str, str]  # its name, which may differ, and a digest


class Introduction(BaseModel):
    software: dict[str, str]
    model: list[File]
    draft: list[File]
    tower: list[File] = []
    tokenizer: list[File]
    reasoning_plugin: list[File]
    flags: dict[str, str]

    @classmethod
    def of(cls, args: Any, settings: Settings, checkpoint: Checkpoint) -> "Introduction":
        software = {
            f"the version of {name}": version(name).partition("+")[0] for name in ("strata-vllm", "vllm", "torch")
        }
        names = [field.name for field in fields(EngineArgs) if not _OWN_ARGUMENTS.fullmatch(field.name)]
        names = [name for name in names if name not in ADOPTED_ARGUMENTS]
        flags = {f"--{name.replace('_', '-')}": getattr(args, name, None) for name in names}
        flags |= {Settings.spell(name): getattr(settings, name) for name in _SHARED_SETTINGS}
        files = {file: (file.name, sampled_digest(file)) for file in checkpoint.files_with_draft}
        draft = checkpoint.draft
        draft_files = () if draft is None else draft.gguf.paths if draft.gguf else checkpoint.files[:1]
        return cls(
            software=software | {"Strata's code": _code_digest()},
            model=[files[file] for file in checkpoint.files],
            draft=[files[file] for file in draft_files],
            tower=[(file.name, sampled_digest(file)) for file in (checkpoint.tower.paths if checkpoint.tower else ())],
            tokenizer=_tokenizer_files(args, checkpoint),
            reasoning_plugin=_whole_files("--reasoning-parser-plugin", [args.reasoning_parser_plugin]),
            flags={flag: json.dumps(value, sort_keys=True, default=repr) for flag, value in flags.items()},
        )

    @classmethod
    def read(cls, node: int, message: bytes) -> "Introduction":
        try:
            return cls.model_validate_json(message)
        except ValidationError as error:
            raise StrataError(f"Node {node} runs another version of Strata. {_SAME_SOFTWARE}") from error

    def require_same(self, other: "Introduction", node: int) -> None:
        """This one is node 0's."""

        def refuse(what: str, first: str, second: str, fix: str) -> None:
            raise StrataError(f"The nodes differ in {what}: node 0 has {first}, and node {node} has {second}. {fix}")

        for what, ours in self.software.items():
            if (theirs := other.software.get(what)) != ours:
                refuse(what, quote(ours), quote(theirs), _SAME_SOFTWARE)
        for what, our_files, their_files, fix in (
            ("the model's files", self.model, other.model, "Copy one machine's files to the others."),
            ("the MTP draft", self.draft, other.draft, "Give all the same, or all --strata-mtp off."),
            ("the vision tower", self.tower, other.tower, "Give all the same, or all --strata-mmproj off."),
            ("the tokenizer", self.tokenizer, other.tokenizer, "Give all the same files, and the same --tokenizer."),
            ("--reasoning-parser-plugin", self.reasoning_plugin, other.reasoning_plugin, "Give all the same file."),
        ):
            for one, another in zip_longest(our_files, their_files):
                if not (one and another and one[1] == another[1]):
                    refuse(what, _describe(one), _describe(another), fix)
        for flag, ours in self.flags.items():
            if (theirs := other.flags.get(flag)) != ours:
                refuse(flag, _shown(ours), _shown(theirs), "Give it the same value on every machine.")


def _tokenizer_files(args: Any, checkpoint: Checkpoint) -> list[File]:
    """A GGUF's own tokenizer is in its header."""
    if args.skip_tokenizer_init or (checkpoint.gguf and not args.tokenizer):
        return []
    source, revision = args.tokenizer or str(checkpoint.path), args.tokenizer_revision
    paths = (
        cached_file(source, name, revision=revision, token=args.hf_token, _raise_exceptions_for_missing_entries=False)
        for name in _TOKENIZER_FILES
    )
    return _whole_files("--tokenizer", paths)


def _whole_files(flag: str, paths: Iterable[str | None]) -> list[File]:
    try:
        return [(path.name, _text_digest([path])) for path in map(Path, filter(None, paths))]
    except (OSError, ValueError) as error:
        raise StrataError(f"{flag} cannot be read on this machine. Check its path: {quote(str(error))}") from error


def _code_digest() -> str:
    """Clones of different commits have one version."""
    folders = (Path(str(package.origin)).parent for package in filter(None, map(find_spec, _PACKAGES)))
    return _text_digest(path for folder in folders for path in sorted(folder.rglob("*.py")))


def _text_digest(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        digest.update(path.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()[:12]


def _describe(file: File | None) -> str:
    return f"{quote(file[0])} (digest {quote(file[1])})" if file else "no such file"


def _shown(value: str | None) -> str:
    return "no value" if value in (None, "null") else quote(str(value).strip('"'))
