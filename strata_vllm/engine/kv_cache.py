"""Sizing vLLM's KV cache, and giving it memory that a card's manager can move."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from vllm.config import set_current_vllm_config
from vllm.logger import init_logger
from vllm.v1.attention.backends.utils import record_kv_cache_layout
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState
from vllm.v1.worker.mamba_utils import is_mamba_group

from strata_patches import dry_launches, kv_allocation
from strata_placement import estimates
from strata_placement.ledger import SMALLEST_CHUNK, conversation_limit
from strata_placement.sizes import MIB, format_size
from strata_vllm.drafting import method
from strata_vllm.engine import kv_paging
from strata_vllm.engine.kv_room import KvRoom
from strata_vllm.engine.runtime import OnCard, Runtime
from strata_vllm.engine.warmup.rehearsal import rehearsing
from strata_vllm.errors import StrataError
from strata_vllm.memory.kv_pages import KvPages
from strata_vllm.memory.ram_kv.pages import SplitKvPages
from strata_vllm.memory.ram_kv.store import PinnedKv, RamKv
from strata_vllm.memory.token_buffers import adopt_token_buffers

logger = init_logger(f"vllm.{__name__}")

LATE_BYTES = 256 * MIB  # kernels are yet to be loaded, however few the graphs


def measure(runtime: Runtime, block_share: float) -> KvRoom:
    """Call it once. `block_share` is the stage's, of the whole model's."""
    config, card = runtime.stock.config, runtime.card
    context, num_requests = config.model_config.max_model_len, config.scheduler_config.max_num_seqs
    num_drafts = config.num_speculative_tokens if method.is_in_use(config.speculative_config) else 0
    value_bytes = estimates.kv_value_bytes(config.cache_config.cache_dtype, config.model_config.dtype.itemsize)
    num_tokens = context * num_requests if card else context
    wanted = estimates.kv_capacity(runtime.weights.checkpoint.spec, num_tokens, num_requests, num_drafts, value_bytes)
    wanted = round(block_share * (config.cache_config.kv_cache_memory_bytes or wanted))
    if card:
        return KvRoom(wanted, _limit_on(card, runtime))
    logger.info("%d requests share %s tokens, in %s of RAM.", num_requests, f"{context:,}", format_size(wanted))
    return KvRoom(wanted, wanted)


@contextmanager
def allocating(runtime: Runtime, config: KVCacheConfig, pinned: PinnedKv | None) -> Iterator[RamKv | None]:
    """For the block in which vLLM makes the cache."""
    state, cache_config = runtime.stock.runner.model_state, runtime.stock.config.cache_config
    if runtime.stage and isinstance(state, MambaHybridModelState):
        # vLLM sets about saving recurrent state even on a stage that has none, and fails.
        state.prefix_caching &= any(group.layer_names and is_mamba_group(group) for group in config.kv_cache_groups)
    if not (card := runtime.card):
        yield None
        return
    record_kv_cache_layout(cache_config, config.kv_cache_layout)
    layout = cache_config.get_resolved_kv_cache_layout()
    paging: AbstractContextManager[RamKv | None] = nullcontext()
    kv: KvPages
    if pinned:
        kv = pages = SplitKvPages(card.driver, config, pinned.shape)
        paging = kv_paging.attaching(runtime, pinned, pages)
    else:
        kv = KvPages(card.driver, config, layout.is_block_compact and not layout.is_block_outermost)
    card.memory.admit(kv)
    blocks = kv.range.tensor[: config.kv_cache_tensors[0].size]
    # In a rehearsal, vLLM's CUDA kernels read tables of indices that its Triton kernels have not filled.
    with kv_allocation.allocated_from(blocks), dry_launches.zeroed_tensors(), paging as ram_kv:
        yield ram_kv


@torch.inference_mode()
def _limit_on(card: OnCard, runtime: Runtime) -> int:
    stock, runner, memory = runtime.stock, runtime.stock.runner, card.memory
    # vLLM's layers size their workspaces in this run. It would take a whole chunk, which the card may not afford.
    largest, runner.max_num_tokens = runner.max_num_tokens, min(runner.max_num_tokens, SMALLEST_CHUNK)
    with set_current_vllm_config(stock.config), rehearsing(runtime):
        runner.profile_run()
    runner.max_num_tokens = largest
    card.driver.synchronize()
    inputs = runtime.stage.hidden_states.inputs.values() if runtime.stage else ()
    memory.admit(*adopt_token_buffers(card.driver, runner.get_model(), stock.speculator, inputs, runner.max_num_reqs))
    card.experts.streaming.release_buffer()
    card.driver.release_torch_cache()
    room = memory.gauge.free_bytes() - memory.reserve - memory.slack - max(runtime.assignment.graph_bytes, LATE_BYTES)
    if (limit := conversation_limit(room, memory.prompt_cost)) <= 0:
        raise StrataError(
            f"{memory.gauge.card} has no room for conversations once the model is loaded. Raise its cap or free it by "
            f"{format_size(memory.prompt_cost.of(1024) - room)}, or lower --strata-reserve."
        )
    return limit
