"""Sizing a card's KV cache and its CPU lane before its expert cache opens, and telling the user the outcome."""

from typing import TYPE_CHECKING

import torch
from vllm.config import set_current_vllm_config
from vllm.logger import init_logger

from strata_kernels.experts.compute import ExpertShape
from strata_placement.deal import Deal, deal_by_share, deal_by_speed
from strata_placement.ledger import SLACK_BYTES, SMALLEST_CHUNK, conversation_limit
from strata_placement.sizes import MIB, format_size
from strata_vllm.drafting import method
from strata_vllm.engine.warmup.rehearsal import rehearsing
from strata_vllm.errors import StrataError
from strata_vllm.experts.lanes.speeds import measure_lanes
from strata_vllm.launch import drafting
from strata_vllm.memory.token_buffers import adopt_token_buffers

if TYPE_CHECKING:
    from strata_vllm.engine.elastic_worker import ElasticWorker

logger = init_logger(f"vllm.{__name__}")

LAYER_SECONDS, FASTEST_VRAM = 100e-6, 1e12  # the link idles during a layer's dense work: its launches, or its reads
GRAPH_BYTES = 256 * MIB  # graphs and kernels that are yet to be loaded when the KV cache is sized


@torch.inference_mode()
def conversation_capacity(worker: "ElasticWorker") -> int:
    runner, memory = worker.model_runner, worker.memory
    # vLLM's layers size their workspaces in this run. It would take a whole chunk, which the card may not afford.
    largest, runner.max_num_tokens = runner.max_num_tokens, min(runner.max_num_tokens, SMALLEST_CHUNK)
    with set_current_vllm_config(worker.vllm_config), rehearsing(worker):
        runner.profile_run()
    runner.max_num_tokens = largest
    worker.driver.synchronize()
    inputs = worker.stage.hidden_states.inputs.values() if worker.stage else ()
    memory.token_buffers = adopt_token_buffers(worker.driver, worker.get_model(), worker.speculator, inputs)
    worker.experts.release_prefetch_buffer()
    worker.driver.release_torch_cache()

    room = memory.gauge.free_bytes() - memory.reserve - SLACK_BYTES - GRAPH_BYTES
    room -= drafting.GRAPH_BYTES if method.is_in_use(worker.vllm_config.speculative_config) else 0
    limit = conversation_limit(room, memory.prompt_cost)
    if limit <= 0:
        raise StrataError(
            f"{memory.gauge.card} has no room for conversations once the model is loaded. Raise its cap or free it by "
            f"{format_size(memory.prompt_cost.of(SMALLEST_CHUNK) - room + GRAPH_BYTES)}, or lower --strata-reserve."
        )
    num_tokens = worker.model_config.max_model_len * worker.scheduler_config.max_num_seqs
    return min(limit, worker.conversation_bytes(worker.weights.checkpoint, num_tokens))


@torch.inference_mode()
def deal_misses(worker: "ElasticWorker") -> None:
    """Tell each layer how many of its misses go to the CPU."""
    side, cache, share = worker.host_side, worker.experts.cache, worker.settings.cpu_share
    if side.team is None:
        return
    idle_link_seconds = _idle_link_seconds(worker)
    deals: dict[ExpertShape, Deal] = {}
    for index, shape in enumerate(layer.shape for layer in cache.layers):
        if share is not None:
            deals[shape] = deal_by_share(share, side.store.num_experts)
        elif shape not in deals:
            speeds = measure_lanes(worker.driver, side.store, side.team, index)
            deals[shape] = deal_by_speed(speeds, 0 if side.store.handle else idle_link_seconds, side.store.num_experts)
            logger.info(
                "Experts of %s and %s take %.0f us over the link, or %.0f us on %d threads after %.0f us a layer. "
                "The CPU takes %s of 1 to 8 misses.",
                shape.gate.name, shape.down.name, 1e6 * speeds.fetch, 1e6 * speeds.cpu, side.team.num_threads,
                1e6 * speeds.cpu_fixed, ", ".join(map(str, deals[shape].on_cpu[1:9])),
            )  # fmt: skip
        cache.set_deal(index, deals[shape])


def measure_helpers(worker: "ElasticWorker") -> None:
    dtype = worker.model_config.dtype
    worker.helper_cards.measure(worker.driver, worker.host_side.team, dtype, _idle_link_seconds(worker))


def _idle_link_seconds(worker: "ElasticWorker") -> float:
    return max(LAYER_SECONDS, worker.weights.checkpoint.dense_bytes / len(worker.experts.cache.layers) / FASTEST_VRAM)


def describe_plan(worker: "ElasticWorker") -> dict[str, str]:
    memory, layers = worker.memory, worker.assignment.layers
    return ({"layers": f"{layers[0]}-{layers[-1]}"} if worker.stage else {}) | {
        "gpu": memory.gauge.card.label,
        "device": memory.gauge.card.name,
        "cap_bytes": str(memory.gauge.cap or ""),
        "cpu_threads": str(worker.host_side.team.num_threads if worker.host_side.team else 0),
        "max_model_len": str(worker.model_config.max_model_len),
        "max_requests": str(worker.scheduler_config.max_num_seqs),
    }


def log_plan(worker: "ElasticWorker") -> None:
    memory, cache, checkpoint = worker.memory, worker.experts.cache, worker.weights.checkpoint
    assert memory.kv is not None
    num_experts, context = sum(layer.num_experts for layer in cache.layers), worker.model_config.max_model_len
    block_bytes, groups = memory.kv.block_bytes, worker.model_runner.kv_cache_config.kv_cache_groups
    most_blocks = sum(group.max_allocated_blocks_per_request(worker.vllm_config) for group in groups)
    logger.info(
        "%s caches %s of %s experts; %s of RAM is pinned. VRAM: %s.",
        memory.gauge.card, f"{cache.num_slots:,}", f"{num_experts:,}", format_size(worker.weights.host.num_bytes),
        memory.ledger(checkpoint.dense_bytes),
    )  # fmt: skip
    logger.info(
        "KV and recurrent state take cache pages as they are used: %s for a short request, %s for one of %s tokens, "
        "and at most %s for all %d. A prompt borrows %s, and %s per 1,000 tokens, in chunks of up to %s.",
        format_size(len(groups) * block_bytes), format_size(most_blocks * block_bytes), f"{context:,}",
        format_size(len(memory.kv.range.tensor)), worker.scheduler_config.max_num_seqs,
        format_size(memory.prompt_cost.fixed), format_size(1000 * memory.prompt_cost.per_token), f"{memory.chunk:,}",
    )  # fmt: skip
