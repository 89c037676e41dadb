"""Opens the helper cards that a worker is assigned, and measures them."""

from collections.abc import Callable, Iterable, Sequence

import torch
from vllm.logger import init_logger

from strata_kernels.host.cpu_team import CpuTeam
from strata_placement.cards import OLDEST_WITH_BFLOAT16
from strata_placement.helper_deal import Kind
from strata_vllm.device.driver import Driver
from strata_vllm.device.gauge import Gauge
from strata_vllm.device.host_memory import LEAST_MARGIN, HostMemory
from strata_vllm.errors import StrataError
from strata_vllm.experts.cache import ExpertCache
from strata_vllm.experts.lanes.helper.card import Helper
from strata_vllm.experts.lanes.helper.speeds import measure_helper
from strata_vllm.experts.lanes.helper.workspace import Sizes
from strata_vllm.memory.helper import HelperMemory
from strata_vllm.spec.launch import AssignedCard

logger = init_logger(f"vllm.{__name__}")

PIECE_TOKENS = 1024
MOST_TOKENS = 16384  # by then, a chunk's activations and sums outweigh the experts that a helper would save


def sizes_for(top_k: int, max_decode_tokens: int, largest_chunk: int) -> Sizes:
    max_tokens = max(max_decode_tokens, min(largest_chunk, MOST_TOKENS))
    return Sizes(top_k, max_tokens, max(max_decode_tokens, min(max_tokens, PIECE_TOKENS)))


def open_helpers(
    cards: Iterable[tuple[AssignedCard, Gauge]],
    open_driver: Callable[[int], Driver],
    stage_driver: Driver,
    cache: ExpertCache,
    host: HostMemory,
    dtype: torch.dtype,
    sizes: Sizes,
    cache_limit: int | None,
) -> list[HelperMemory]:
    """With no slots yet. `open_driver` takes a CUDA device's index, and `dtype` is the model's."""
    memories = []
    for assigned, gauge in cards:
        own_dtype = dtype if gauge.card.capability >= OLDEST_WITH_BFLOAT16 else torch.float16
        driver = open_driver(assigned.device_index)
        stage_driver.enter_thread()  # opening a driver makes its device current
        wanted = sizes.max_tokens * cache.layers[0].shape.hidden * (dtype.itemsize + 4) + 2 * LEAST_MARGIN
        if host.pinnable(wanted) < wanted:  # longer chunks then do without the helper
            sizes = sizes._replace(max_tokens=sizes.piece_tokens)
        try:
            helper = Helper(driver, cache, host, own_dtype, sizes, cache_limit)
        except torch.OutOfMemoryError as error:
            raise _no_room(gauge) from error
        memories.append(HelperMemory(helper, gauge, assigned.reserve, stage_driver))
    return memories


def measure_helpers(
    memories: Sequence[HelperMemory],
    stage_driver: Driver,
    team: CpuTeam | None,
    dtype: torch.dtype,
    idle_link_seconds: float,
) -> None:
    """Before the caches open."""
    for memory in memories:
        helper = memory.helper
        for shape in dict.fromkeys(helper.shapes):
            try:
                speeds = measure_helper(helper, stage_driver, team, helper.shapes.index(shape), dtype)
            except torch.OutOfMemoryError as error:
                raise _no_room(memory.gauge) from error
            except RuntimeError as error:  # such as a driver that will not capture a graph across the two cards
                raise StrataError(
                    f"{memory.gauge.card} failed its trial as a helper ({error}). Use --strata-helpers none."
                ) from error
            helper.set_speeds(shape, speeds, idle_link_seconds)
            trip = speeds.trips[Kind.TOKEN]
            logger.info(
                "Experts of %s and %s take %.1f us on %s, after %.0f us there and back, against %.0f us for a "
                "miss. One fills a slot there in %.0f us.",
                shape.gate.name, shape.down.name, 1e6 * trip.per_tile, memory.gauge.card,
                1e6 * (trip.fixed + trip.per_token), 1e6 * speeds.stage.fetch, 1e6 * speeds.fill,
            )  # fmt: skip


def _no_room(gauge: Gauge) -> StrataError:
    return StrataError(
        f"There is no VRAM to start {gauge.card} as a helper. Close other programs, or use --strata-helpers none."
    )
