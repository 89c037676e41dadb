"""Sizing and warming a card before its cache opens."""

from typing import TYPE_CHECKING

import torch
from vllm.config import set_current_vllm_config
from vllm.logger import init_logger
from vllm.v1.worker.gpu.warmup import run_mixed_prefill_decode_warmup

from strata_placement import estimates
from strata_placement.ledger import SLACK_BYTES, SMALLEST_CHUNK, PromptCost, conversation_limit
from strata_placement.sizes import MIB, format_size
from strata_vllm.errors import StrataError
from strata_vllm.experts.gpu_runner import LONG_PAIRS_PER_EXPERT

if TYPE_CHECKING:
    from strata_vllm.engine.elastic_worker import ElasticWorker

logger = init_logger(f"vllm.{__name__}")

GRAPH_BYTES = 256 * MIB  # graphs and kernels that are yet to be loaded when the KV cache is sized
CONTEXT_BYTES = 192 * MIB  # attention's scratch grows with the context, which warm-up does not have
MEASURED_TOKENS = 4096


@torch.inference_mode()
def conversation_capacity(worker: "ElasticWorker") -> int:
    runner, memory = worker.model_runner, worker.memory
    # vLLM's layers size their workspaces in this run. It would take a whole chunk, which the card may not afford.
    largest, runner.max_num_tokens = runner.max_num_tokens, min(runner.max_num_tokens, SMALLEST_CHUNK)
    with set_current_vllm_config(worker.vllm_config):
        runner.profile_run()
    runner.max_num_tokens = largest
    worker.driver.synchronize()
    worker.experts.release_staging()
    worker.driver.release_torch_cache()

    room = memory.gauge.free_bytes() - memory.reserve - SLACK_BYTES - GRAPH_BYTES
    limit = conversation_limit(room, memory.prompt_cost)
    if limit <= 0:
        raise StrataError(
            f"{memory.gauge.card} has no room for conversations once the model is loaded. Raise its cap or free it by "
            f"{format_size(memory.prompt_cost.of(SMALLEST_CHUNK) - room + GRAPH_BYTES)}, or lower --strata-reserve."
        )
    wanted = estimates.conversations_bytes(
        worker.weights.checkpoint.config,
        worker.model_config.max_model_len * worker.scheduler_config.max_num_seqs,
        worker.scheduler_config.max_num_seqs,
        worker.model_config.dtype.itemsize,
    )
    return min(limit, worker.cache_config.kv_cache_memory_bytes or wanted)


@torch.inference_mode()
def warm_up_prompts(worker: "ElasticWorker") -> None:
    """Compile every kernel that a prompt can need, and measure the memory that a token takes."""
    memory, driver = worker.memory, worker.driver
    config, layer = worker.weights.checkpoint.config, worker.weights.expert_layers[0]
    room = memory.gauge.free_bytes() - memory.reserve
    largest = min(memory.largest_chunk, max(SMALLEST_CHUNK, memory.prompt_cost.tokens_within(room) // 2))
    first_long = -(-LONG_PAIRS_PER_EXPERT * layer.num_experts // config.get("num_experts_per_tok", 1))

    held: list[int] = []

    def sample(grammar_output: None) -> None:
        worker.sample_tokens(grammar_output)
        held.append(driver.torch_bytes())  # torch keeps what it took, so this is the step's peak

    peaks = {}
    for num_tokens in sorted({min(size, largest) for size in (3, 17, 80, 300, first_long + 1, MEASURED_TOKENS)}):
        driver.release_torch_cache()
        at_rest = driver.torch_bytes()
        held.clear()
        if run_mixed_prefill_decode_warmup(
            worker.model_runner, worker.execute_model, sample, num_tokens, prefill_only_fallback=True
        ):
            peaks[num_tokens] = max(held) - at_rest

    num_tokens, staging = max(peaks, default=0), worker.experts.cache.staging.num_bytes
    if num_tokens >= 1024:  # in less, the fixed costs hide a token's
        per_token = max(peaks[num_tokens] - staging, num_tokens) * 11 // 10 // num_tokens
        memory.prompt_cost = PromptCost(staging + CONTEXT_BYTES, per_token)


def describe_plan(worker: "ElasticWorker") -> dict[str, str]:
    memory = worker.memory
    return {
        "gpu": str(memory.gauge.card.index),
        "device": memory.gauge.card.name,
        "cap_bytes": str(memory.gauge.cap or ""),
        "max_model_len": str(worker.model_config.max_model_len),
        "max_requests": str(worker.scheduler_config.max_num_seqs),
    }


def log_plan(worker: "ElasticWorker") -> None:
    memory, cache, checkpoint = worker.memory, worker.experts.cache, worker.weights.checkpoint
    assert memory.kv is not None
    num_experts, context = sum(layer.num_experts for layer in cache.layers), worker.model_config.max_model_len
    state = estimates.conversation_bytes(checkpoint.config, 0)
    per_thousand = estimates.conversation_bytes(checkpoint.config, 1000) - state
    if worker.cache_config.cache_dtype.startswith("fp8"):
        per_thousand //= 2
    logger.info(
        "%s caches %s of %s experts; %s of RAM is pinned. VRAM: %s.",
        memory.gauge.card, f"{cache.num_slots:,}", f"{num_experts:,}", format_size(worker.weights.host.num_bytes),
        memory.ledger(checkpoint.dense_bytes),
    )  # fmt: skip
    logger.info(
        "%d requests of up to %s tokens share at most %s, taken from the cache as they use it: about %s per 1,000 "
        "tokens, and %s of recurrent state each. A prompt borrows %s, and %s per 1,000 tokens in chunks of %s.",
        worker.scheduler_config.max_num_seqs, f"{context:,}", format_size(len(memory.kv.range.tensor)),
        format_size(per_thousand), format_size(state), format_size(memory.prompt_cost.fixed),
        format_size(1000 * memory.prompt_cost.per_token), f"{memory.chunk:,}",
    )  # fmt: skip
