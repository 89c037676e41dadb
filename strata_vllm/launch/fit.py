"""Whether the model can start on this machine, judged from its headers and before CUDA starts."""

import os
from pathlib import Path
from typing import Any

from strata_kernels.quants import ggml
from strata_kernels.quants.types import F16
from strata_placement import estimates
from strata_placement.cards import OLDEST_FOR_KERNELS, OLDEST_WITH_BFLOAT16
from strata_placement.cost.calibration import ENGINE_RAM
from strata_placement.ledger import RUNTIME_BYTES, SLACK_BYTES, SMALLEST_CHUNK, Ledger
from strata_placement.model import needs_bfloat16
from strata_placement.sizes import MIB, format_size
from strata_vllm.device import machine
from strata_vllm.device.cards import Card, is_named, visible_cards
from strata_vllm.errors import StrataError
from strata_vllm.experts.profile import read_profile
from strata_vllm.formats.hf_config import expert_layers, num_experts
from strata_vllm.launch.backends import check_kv_type
from strata_vllm.launch.settings import Settings
from strata_vllm.models.common.checkpoint import Checkpoint

SHORTEST_CONTEXT = 4096


def offered_cards(settings: Settings) -> list[Card]:
    """One for each entry of --strata-gpus, or else all that are visible."""
    cards, choices = visible_cards(), settings.placement.gpus or (settings.gpu and [settings.gpu])
    return [_find_card(cards, choice.name) for choice in choices] if choices else cards


def choose_card(settings: Settings) -> Card | None:
    """The one to serve from if there is no plan."""
    cards = offered_cards(settings)
    return max(cards, key=_suitability, default=None)


def _suitability(card: Card) -> tuple[bool, bool, int]:
    return card.capability >= OLDEST_WITH_BFLOAT16, card.capability >= OLDEST_FOR_KERNELS, card.total_bytes


def check_unplanned(settings: Settings, card: Card | None) -> None:
    """The flags that need several cards, where there is one or none."""
    options, cards = settings.placement, f"{card} is the only card" if card else "no GPU is visible"
    if options.split and card:
        raise StrataError(
            f"--strata-split makes {len(options.split) + 1} stages, but {cards}. Leave it out, or make several cards "
            f"of one, as in --strata-gpus {card.index}:12GiB,{card.index}:10GiB."
        )
    if options.helpers:
        raise StrataError(f"--strata-helpers needs a card beside the stage's, but {cards}. Leave it out.")
    if len(options.reserve) > 1:
        raise StrataError(f"--strata-reserve gives {len(options.reserve)} sizes, but {cards}. Give one, as in 700MiB.")


def _find_card(cards: list[Card], name: str) -> Card:
    named = [card for card in cards if is_named(card, name)]
    if len(named) != 1:
        listed = f"Choose one of: {', '.join(map(str, cards))}." if cards else "None is visible: leave the flag out."
        raise StrataError(f"--strata-gpus: {name!r} matches {len(named)} cards. {listed}")
    return named[0]


def check_dtype(args: Any) -> None:
    if args.dtype in ("float", "float32"):
        raise StrataError("--dtype float32 works only with no GPU. Leave it out, or use bfloat16 or float16.")


def check_card(card: Card, checkpoint: Checkpoint, settings: Settings, args: Any) -> None:
    check_dtype(args)
    if card.capability < OLDEST_FOR_KERNELS:
        raise StrataError(
            f"{card} is too old: Strata needs an RTX 20 card or newer. To serve on the CPU, slowly, hide it by setting "
            "CUDA_VISIBLE_DEVICES to nothing."
        )
    check_kv_type(args, checkpoint, card)
    if card.capability < OLDEST_WITH_BFLOAT16 and needs_bfloat16(checkpoint.config):
        raise StrataError(f"{card} lacks bfloat16, which this model needs. Use an RTX 30 card or newer.")

    num_tokens = args.max_model_len if (args.max_model_len or 0) > 0 else SHORTEST_CONTEXT
    bytes_per_value = estimates.kv_value_bytes(args.kv_cache_dtype)
    least = Ledger(
        dense=checkpoint.dense_bytes,
        runtime=RUNTIME_BYTES + SLACK_BYTES,
        conversations=estimates.conversation_bytes(checkpoint.config, num_tokens, bytes_per_value),
        prompt=estimates.prompt_cost(checkpoint.config, checkpoint.largest_layer_expert_bytes).of(SMALLEST_CHUNK),
        slots=0,
        reserve=settings.reserve,
    )
    free = card.free_bytes()
    is_capped = settings.cap is not None and settings.cap < free
    room = settings.cap if is_capped and settings.cap is not None else free
    if room < least.total:
        fixes = ["raise the cap in --strata-gpus" if is_capped else "close other programs on the card"]
        fixes += ["lower --max-model-len"] * (num_tokens > SHORTEST_CONTEXT) + ["lower --strata-reserve"]
        raise StrataError(
            f"{card} {'is capped at' if is_capped else 'has only'} {format_size(room)}{'' if is_capped else ' free'}, "
            f"which is {-((room - least.total) // MIB):,} MiB too little. The model needs {format_size(least.total)} "
            f"to start: {least}. To fit it, {', '.join(fixes)} or choose a smaller quant."
        )


def check_host(checkpoint: Checkpoint, settings: Settings, has_gpu: bool) -> None:
    least = checkpoint.largest_layer_expert_bytes
    if settings.ram is not None and settings.ram < least:
        raise StrataError(
            f"--strata-ram is {format_size(settings.ram)}, but one layer's experts take {format_size(least)}. Raise it."
        )
    is_free = checkpoint.gguf and machine.is_in_ram(checkpoint.gguf.paths)
    wanted, available = min(settings.ram or least, checkpoint.expert_bytes), machine.available_ram()
    if wanted + ENGINE_RAM > available and not (is_free and wanted == checkpoint.expert_bytes):
        fix = "Lower --strata-ram, or leave it out." if settings.ram else "Close other programs."
        raise StrataError(
            f"Experts need {format_size(wanted)} of RAM and the engine about {format_size(ENGINE_RAM)}, "
            f"but {format_size(available)} is available. {fix}"
        )
    if (settings.cpu_threads or 0) > machine.allowed_threads():
        raise StrataError(
            f"--strata-cpu-threads is {settings.cpu_threads}, but Strata may use {machine.allowed_threads()} CPUs."
        )
    if settings.libggml:
        _check_libggml(settings.libggml)
    elif not ggml.has_avx2() and (settings.cpu_share or not has_gpu):
        raise StrataError("This CPU lacks AVX2, which the packaged libggml needs. Name your own with --strata-libggml.")
    if settings.profile:
        read_profile(settings.profile, (len(expert_layers(checkpoint.config)), num_experts(checkpoint.config)))
    if settings.trace and (os.path.lexists(settings.trace) or not os.access(settings.trace.parent, os.W_OK)):
        raise StrataError(f"--strata-trace: {settings.trace} must be a new file, in a folder that can be written to.")


def _check_libggml(path: Path) -> None:
    ggml.use_build(path)
    try:
        ggml.dot_product(F16, 1)
    except (OSError, AttributeError) as error:
        raise StrataError(
            f"--strata-libggml: {error}. Name a libggml-cpu.so with its libggml-base.so beside it."
        ) from error
