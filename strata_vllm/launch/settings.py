"""Strata's settings, from flags or from `additional_config={"strata": {...}}`."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from strata_placement.errors import PlanError
from strata_placement.options import GpuChoice, PlanOptions
from strata_placement.overrides import OFF, ON, PARSERS, VLLM_FLAGS, or_auto, parse_options, parse_probability
from strata_placement.sizes import MIB, parse_size
from strata_vllm.errors import StrataError

KEY = "strata"
CHECKPOINT_KEY = "strata_checkpoint"  # beside KEY once the model has been found and checked
DRAFT_KEY = "strata_draft"  # with it, the file or folder of the MTP block in use, or "off"
FUNDS_KEY = "strata_funds"  # in the engine, once the workers are ready: each stage's, for the scheduler
SMALLEST_DISK_CACHE = MIB


@dataclass(frozen=True)
class Settings:
    gpu: GpuChoice | None  # the first that is named
    cache: int | None  # None takes what is left
    reserve: int  # the first card's
    state_dir: Path
    ram: int | None  # None takes what is available
    cpu_share: float | None  # None follows measured speeds
    cpu_threads: int | None
    libggml: Path | None
    profile: Path | None
    trace: Path | None
    mtp: str = "auto"  # or "off", a path, or a repository
    draft_tokens: int | None = None  # None follows measured speeds
    draft_min_p: float = 0.0
    placement: PlanOptions = field(default_factory=PlanOptions)  # every flag of Strata's that the planner reads
    disk_cache: int | None = None  # the most bytes of conversations on disk; None keeps none

    @classmethod
    def parse(cls, given: Any) -> "Settings":
        if not isinstance(given, Mapping):
            raise StrataError(
                f'additional_config["{KEY}"] is {given!r}, but must be a dictionary. Use {{}} for defaults.'
            )
        values = {str(name).replace("-", "_"): _as_typed(value) for name, value in given.items() if value is not None}

        def take(name: str, parse: Callable[[str], Any], default: Any = None) -> Any:
            try:
                return parse(values.pop(name)) if name in values else default
            except ValueError as error:
                raise StrataError(f"--strata-{name.replace('_', '-')}: {error}") from error

        try:
            placement = parse_options({name: values.pop(name, None) for name in PARSERS if name not in VLLM_FLAGS})
        except PlanError as error:
            raise StrataError(str(error)) from error
        if placement.mtp not in ("auto", "off") and (placement.mtp[0] == "~" or os.path.exists(placement.mtp)):
            placement = replace(placement, mtp=str(_parse_path(placement.mtp)))
        settings = cls(
            gpu=placement.gpus[0] if placement.gpus else None,
            cache=take("cache", lambda text: or_auto(parse_size)(text.strip())),
            reserve=placement.reserve[0],
            state_dir=take("state_dir", _parse_path) or _default_state_dir(),
            ram=placement.ram,
            cpu_share=placement.cpu_share,
            cpu_threads=placement.cpu_threads,
            libggml=take("libggml", _parse_path),
            profile=take("profile", _parse_path),
            trace=take("trace", lambda text: None if text.lower() in OFF else _parse_path(text)),
            mtp=placement.mtp,
            draft_tokens=placement.draft_tokens,
            draft_min_p=take("draft_min_p", lambda text: parse_probability(text.strip()), 0.0),
            placement=placement,
            disk_cache=take("disk_cache", _parse_disk_cache),
        )
        if values:
            raise StrataError(f"Strata has no setting {min(values)!r}. `vllm serve --help=strata` lists them.")
        if settings.mtp == "off" and settings.draft_tokens:
            raise StrataError("--strata-draft-tokens asks for drafts, which --strata-mtp turns off. Leave one out.")
        return settings

    @property
    def cap(self) -> int | None:
        return self.gpu.cap if self.gpu else None

    @property
    def may_draft(self) -> bool:
        return self.mtp != "off" and self.draft_tokens != 0


def _as_typed(value: Any) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _parse_path(text: str) -> Path:
    if not text:
        raise ValueError("the path is empty.")
    if text.lower() in ("auto", *ON, *OFF):
        raise ValueError(f"it takes a path, not {text!r}. Leave the flag out, or write ./{text} if that is the name.")
    return Path(os.path.expanduser(text)).absolute()


def _parse_disk_cache(text: str) -> int | None:
    if text.strip().lower() in OFF:
        return None
    size = parse_size(text)
    if 0 < size < SMALLEST_DISK_CACHE:
        raise ValueError(f"{text!r} is under 1 MiB, which holds no conversation. Give a size such as 20GiB, or off.")
    return size or None


def _default_state_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "strata"
