"""Whether the model can start on this machine, judged from its headers and before CUDA starts."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from strata_placement import estimates
from strata_placement.ledger import RUNTIME_BYTES, SLACK_BYTES, SMALLEST_CHUNK, Ledger
from strata_placement.sizes import GIB, MIB, format_size
from strata_vllm.checkpoint import Checkpoint
from strata_vllm.errors import StrataError
from strata_vllm.memory.cards import Card, is_named, visible_cards
from strata_vllm.options.settings import Settings

SHORTEST_CONTEXT = 4096
_PROCESSES_RAM = 4 * GIB  # vLLM's API server and engine


def choose_card(settings: Settings) -> Card | None:
    cards = visible_cards()
    if settings.gpu is None:
        return max(cards, key=lambda card: (card.capability >= (8, 0), card.total_bytes), default=None)
    named = [card for card in cards if is_named(card, settings.gpu.name)]
    if len(named) != 1:
        listed = f"Choose one of: {', '.join(map(str, cards))}." if cards else "None is visible: leave the flag out."
        raise StrataError(f"--strata-gpus: {settings.gpu.name!r} matches {len(named)} cards. {listed}")
    return named[0]


def check_card(card: Card, checkpoint: Checkpoint, settings: Settings, args: Any) -> None:
    if args.dtype in ("float", "float32"):
        raise StrataError("--dtype float32 works only with no GPU. Leave it out, or use bfloat16 or float16.")
    if card.capability < (8, 0) and checkpoint.config.get("hc_count"):
        raise StrataError(f"{card} lacks bfloat16, which this model needs. Use an RTX 30 card or newer.")

    num_tokens = args.max_model_len if (args.max_model_len or 0) > 0 else SHORTEST_CONTEXT
    bytes_per_value = 1 if args.kv_cache_dtype.startswith("fp8") else 2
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


def check_ram(checkpoint: Checkpoint) -> None:
    """Pinned pages cannot be swapped or dropped, so trying would end at the OOM killer."""
    ram = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # no cgroup, or "max"
        ram = min(ram, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    if checkpoint.expert_bytes + _PROCESSES_RAM > ram:
        raise StrataError(
            f"The experts take {format_size(checkpoint.expert_bytes)} of pinned RAM and vLLM about "
            f"{format_size(_PROCESSES_RAM)} more, but there is {format_size(ram)}. Choose a smaller quant."
        )
