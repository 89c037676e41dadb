"""Strata's settings, from flags or from `additional_config={"strata": {...}}`. None leaves the choice to Strata."""

import os
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from strata_placement.options import DEFAULT_RESERVE, MOST_DRAFT_TOKENS, GpuChoice, PlanOptions
from strata_placement.sizes import parse_size
from strata_vllm.launch import values
from strata_vllm.launch.flags import Flag, Flags
from strata_vllm.spec.pictures import DEFAULT_TOKENS

KEY = "strata"
AUTO = ("auto",)
KvType = Literal["auto", "bfloat16", "float16", "fp8", "fp8_e4m3", "fp8_e5m2"]
Fraction = Annotated[float, Field(ge=0, le=1)]

_FRACTION = "a number from 0 to 1, with a decimal point, such as 0.4"


def _default_state_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "strata"


class Settings(Flags):
    prefix = "strata_"

    # fmt: off
    gpus: Annotated[tuple[GpuChoice, ...] | None, Flag(
        "GPU[:CAP],...",
        "The cards that may be used, by index in nvidia-smi or UUID, each with an optional cap on all that Strata "
        "holds on it, as in 0:24GiB,1. A GPU listed twice, with caps, makes two cards. Without this, all.",
        values.gpus, is_planned=True,
    )] = None
    split: Annotated[tuple[int, ...] | None, Flag(
        "auto|K1,K2", "The first layer of each stage after the first. Without this, auto: the planner's choice.",
        values.split, AUTO, is_planned=True,
    )] = None
    gpu_order: Annotated[Literal["auto", "as-given"], Flag(
        "auto|as-given", "Whether the stages keep the order in which their cards are listed. Without this, auto.",
        lambda text: text.lower().replace("_", "-"), is_not="a choice. Write one of auto, as-given", is_planned=True,
    )] = "auto"
    helpers: Annotated[tuple[str, ...] | None, Flag(
        "auto|none|GPU,...",
        "The cards that hold and compute experts for a stage. Without this, auto: the planner's choice.",
        values.helpers, AUTO, is_planned=True,
    )] = None
    workload: Annotated[Literal["chat", "agent", "batch"], Flag(
        "chat|agent|batch", "The mix of prompt and reply to plan for. Without this, chat.",
        str.lower, is_not="a choice. Write one of chat, agent, batch", is_planned=True,
    )] = "chat"
    cache: Annotated[int | None, Flag(
        "auto|SIZE", "The most VRAM for cached experts, on each card. Without this, auto: all that is left.",
        parse_size, AUTO,
    )] = None
    reserve: Annotated[tuple[int, ...], Flag(
        "SIZE[,...]",
        "VRAM to keep free on a card and inside its cap: one size, or one for each card. Without this, 700MiB.",
        values.sizes, is_planned=True,
    )] = (DEFAULT_RESERVE,)
    state_dir: Annotated[Path, Flag(
        "FOLDER",
        "Where Strata keeps files between starts. Without this, $XDG_STATE_HOME/strata or ~/.local/state/strata.",
        values.path,
    )] = Field(default_factory=_default_state_dir)
    ram: Annotated[int | None, Flag(
        "auto|SIZE",
        "The most RAM for weights, paged KV and idle conversations. Experts beyond it are read from the model's files. "
        "Without this, auto: what is available, less a margin.",
        parse_size, AUTO, is_planned=True,
    )] = None
    ram_cache: Annotated[int | None, Flag(
        "auto|SIZE|off",
        "The part of --strata-ram in which idle conversations wait for their next turn. Without this, auto: half of "
        "what the weights leave, up to 8GiB.",
        values.ram_cache, AUTO, is_planned=True,
    )] = None
    kv_resident: Annotated[int | Literal["all"] | None, Flag(
        "auto|N|all",
        "Page sparse attention's KV to RAM, and keep N tokens of each layer in VRAM. With all, nothing is paged. "
        "Without this, auto: 16K where the context would otherwise be cut or slow.",
        values.kv_resident, AUTO, is_planned=True,
    )] = None
    cpu_share: Annotated[Fraction | None, Flag(
        "auto|F", "The share of missed experts that the CPU computes, from 0 to 1. Without this, auto: by measurement.",
        values.fraction, AUTO, f"a share. Write auto, or {_FRACTION}", is_planned=True,
    )] = None
    cpu_threads: Annotated[int | None, Flag(
        "auto|N", "Threads that compute experts. Without this, auto: the usable CPUs, less one or two beside a GPU.",
        str, AUTO, "a number of threads. Write auto, or 1 to 4,096", is_planned=True,
    )] = Field(default=None, ge=1, le=4096)
    libggml: Annotated[Path | None, Flag(
        "FILE", "Your own libggml-cpu.so, with its libggml-base.so beside it.", values.path,
    )] = None
    profile: Annotated[Path | None, Flag(
        "FILE", "An expert-profile.bin to warm the caches from. Without this, the profile that the last run saved.",
        values.path,
    )] = None
    trace: Annotated[Path | None, Flag(
        "FILE", "Record routing in this new file. Slows each step.", values.path, values.OFF,
    )] = None
    mtp: Annotated[str, Flag(
        "auto|off|PATH|REPO[:QUANT]",
        "The MTP block that drafts tokens. Without this, auto: the model's own, or an mtp-*.gguf beside it, if the "
        "plan says that it pays.",
        values.companion, is_planned=True,
    )] = "auto"
    draft_tokens: Annotated[int | None, Flag(
        "auto|N",
        f"Drafts in each step, from 0 to {MOST_DRAFT_TOKENS}. Without this, auto: whichever is measured to be fastest, "
        "up to the plan's number.",
        str, AUTO, f"a number of drafts. Write auto, or 0 to {MOST_DRAFT_TOKENS}", is_planned=True,
    )] = Field(default=None, ge=0, le=MOST_DRAFT_TOKENS)
    draft_min_p: Annotated[Fraction, Flag(
        "P",
        "Drop a draft, and those after it, if the MTP block gives it less than this probability. Without this, 0.",
        values.fraction, is_not=f"a probability. Write {_FRACTION}",
    )] = 0.0
    mmproj: Annotated[str, Flag(
        "auto|off|PATH|REPO[:QUANT]",
        "The vision tower that reads pictures. Without this, auto: the one in the model's safetensors, or an "
        "mmproj-*.gguf beside its GGUF or in its repository.",
        values.companion, is_planned=True,
    )] = "auto"
    picture_tokens: Annotated[int, Flag(
        "N", f"The most tokens of one picture. A larger one is scaled down. Without this, {DEFAULT_TOKENS}.",
        is_not="a whole number from 256 to 16,384", is_planned=True,
    )] = Field(default=DEFAULT_TOKENS, ge=256, le=16384)
    disk_cache: Annotated[int | None, Flag(
        "SIZE|off",
        "Keep up to this much of conversations' KV and recurrent state in the state folder, for later requests "
        "and later starts. The files are as private as the prompts. Without this, off.",
        values.disk_cache, values.OFF,
    )] = None
    # fmt: on

    @property
    def draft_source(self) -> str:
        """As --strata-mtp, but off if no draft would be made."""
        return "off" if self.draft_tokens == 0 else self.mtp

    def for_planner(self, max_model_len: int | None, max_num_seqs: int | None, kv_cache_dtype: str) -> PlanOptions:
        return PlanOptions(
            gpus=self.gpus, split=self.split, keeps_order=self.gpu_order == "as-given", helpers=self.helpers,
            workload=self.workload, reserve=self.reserve, ram=self.ram, cpu_share=self.cpu_share,
            cpu_threads=self.cpu_threads, mtp=self.mtp, draft_tokens=self.draft_tokens, max_model_len=max_model_len,
            max_num_seqs=max_num_seqs, kv_cache_dtype=kv_cache_dtype, ram_cache=self.ram_cache,
            kv_resident=self.kv_resident,
        )  # fmt: skip


class Limits(Flags):
    """vLLM's flags that a plan depends on. `strata plan` reads them without vLLM."""

    # fmt: off
    max_model_len: Annotated[int | None, Flag(
        "auto|N", "The context that must fit. Without this, the workload's.", values.context, ("auto", "-1"),
    )] = None
    max_num_seqs: Annotated[int | None, Flag(
        "N", "The most requests at once. Without this, 16.", is_not="a whole number from 1 to 65,536",
    )] = Field(default=None, ge=1, le=65536)
    kv_cache_dtype: Annotated[KvType, Flag(
        "auto|fp8", "With fp8, KV takes half the room.",
        lambda text: text.lower().replace("-", "_"), is_not="a choice. Write one of auto, bfloat16, float16, fp8",
    )] = "auto"
    # fmt: on
