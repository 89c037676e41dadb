"""Measures a card's link, CPU lane and helpers, and tells each layer how to deal its misses among them."""

import statistics
from dataclasses import replace

import torch
from vllm.logger import init_logger

from strata_kernels.experts.compute import ExpertShape
from strata_kernels.host.cpu_team import CpuTeam
from strata_placement import helper_deal
from strata_placement.deal import LaneSpeeds, deal_by_share, deal_by_speed
from strata_placement.prompt_deal import PromptSpeeds
from strata_vllm.engine.helper_cards import measure_helpers
from strata_vllm.engine.runtime import OnCard, Runtime
from strata_vllm.experts.lanes.speeds import measure_further_pair, measure_lanes
from strata_vllm.experts.store import ExpertStore

logger = init_logger(f"vllm.{__name__}")


@torch.inference_mode()
def measure(runtime: Runtime, card: OnCard) -> None:
    team, cache = runtime.host.team, card.experts.cache
    idle_link_seconds = float(helper_deal.idle_link_seconds(runtime.assignment.dense_bytes / len(cache.layers)))
    if team is not None:
        _deal_misses(runtime, card, team, idle_link_seconds)
    measure_helpers(card.memory.helpers, card.driver, team, runtime.stock.config.model_config.dtype, idle_link_seconds)


def _deal_misses(runtime: Runtime, card: OnCard, team: CpuTeam, idle_link_seconds: float) -> None:
    store, cache, share = runtime.host.store, card.experts.cache, runtime.launch.cpu_share
    if share is not None:
        deals = {layer.shape: deal_by_share(share, store.num_experts) for layer in cache.layers}
    else:
        deals, first_layers = {}, {layer.shape: index for index, layer in reversed(list(enumerate(store.layers)))}
        for shape, speeds in _measure_shapes(card, store, team, first_layers).items():
            assert card.experts.prompt_share is not None
            further_pair = measure_further_pair(store, team, first_layers[shape], speeds)
            card.experts.prompt_share.speeds[shape] = PromptSpeeds(speeds, further_pair)
            deals[shape] = deal_by_speed(speeds, 0 if store.handle else idle_link_seconds, store.num_experts)
            logger.info(
                "Experts of %s and %s take %.0f us over the link, or %.0f us on %d threads after %.0f us a layer. "
                "The CPU takes %s of 1 to 8 misses.",
                shape.gate.name, shape.down.name, 1e6 * speeds.fetch, 1e6 * speeds.cpu, team.num_threads,
                1e6 * speeds.cpu_fixed, ", ".join(map(str, deals[shape].on_cpu[1:9])),
            )  # fmt: skip
    for index, layer in enumerate(cache.layers):
        cache.set_deal(index, deals[layer.shape])


def _measure_shapes(
    card: OnCard, store: ExpertStore, team: CpuTeam, first_layers: dict[ExpertShape, int]
) -> dict[ExpertShape, LaneSpeeds]:
    """The link has one speed for them all, which a single measurement can miss if another program uses it too."""
    measured = {shape: measure_lanes(card.driver, store, team, index) for shape, index in first_layers.items()}
    byte_seconds = statistics.median(speeds.fetch / shape.num_bytes for shape, speeds in measured.items())
    return {shape: replace(speeds, fetch=byte_seconds * shape.num_bytes) for shape, speeds in measured.items()}
