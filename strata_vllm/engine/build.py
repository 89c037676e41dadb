"""Builds a worker's runtime. The CPU, a card and a stage differ only in what it is built from."""

from collections.abc import Callable, Sequence

import torch
from vllm.config.compilation import CompilationConfig, decode_cudagraph_capture_max_tokens

from strata_kernels.drafts.accept import accept_drafts
from strata_kernels.quants import ggml
from strata_patches import delta_net_tiles, dropped_drafts, mamba_tiles, routing_forms, seeded_drafts
from strata_placement import estimates
from strata_placement.cost.calibration import DISK_BOUND_SHARE
from strata_placement.ledger import DECODE_TOKENS
from strata_placement.sizes import MIB
from strata_vllm.device.cards import Card
from strata_vllm.device.driver import Driver
from strata_vllm.device.gauge import Gauge
from strata_vllm.device.host_memory import HostMemory
from strata_vllm.drafting import method
from strata_vllm.engine.helper_cards import open_helpers, sizes_for
from strata_vllm.engine.host_side import HostSide
from strata_vllm.engine.runtime import OnCard, Runtime, Stock
from strata_vllm.engine.warmup import expert_kernels
from strata_vllm.engine.warmup.compilers import Compilers
from strata_vllm.engine.warmup.phases import phase
from strata_vllm.experts.cache import ExpertCache
from strata_vllm.experts.cpu_runner import CpuExperts
from strata_vllm.experts.gpu_runner import GpuExperts
from strata_vllm.experts.lanes.host import HostLane
from strata_vllm.experts.lanes.shared import SharedLane
from strata_vllm.formats.file_watch import FileWatch
from strata_vllm.layers.fusing import fuse_decode
from strata_vllm.layers.weights import ModelWeights, RunExperts
from strata_vllm.memory.manager import VramManager
from strata_vllm.models.common.checkpoint import Checkpoint
from strata_vllm.models.common.handover import take_over_tower
from strata_vllm.pictures.in_steps import PicturesInSteps
from strata_vllm.pictures.positions import positions_of
from strata_vllm.spec.launch import AssignedCard, Launch
from strata_vllm.stages.gauge import StageGauge
from strata_vllm.stages.stage import Stage

MIN_DECODE_TOKENS = 16
PINNED_MARGIN = 128 * MIB  # for all that is pinned after the weights, and as much again for saved conversations

OpenDriver = Callable[[int], Driver]  # by CUDA's index


def pinned_margin(launch: Launch) -> int:
    return PINNED_MARGIN * (2 if launch.disk_cache else 1)


def open_gauges(launch: Launch, rank: int, open_card: Callable[[AssignedCard], Card]) -> list[Gauge]:
    """Of the stage's own card, and then of its helpers. Call before CUDA starts."""
    gauges, owners = list[Gauge](), dict[int, Gauge]()
    for card in launch.stages[rank].cards:
        kind = StageGauge if len(launch.stages) > 1 and not gauges else Gauge
        gauges.append(kind(open_card(card), card.cap, owners.get(card.device_index)))
        owners.setdefault(card.device_index, gauges[-1])
    return gauges


def build(
    launch: Launch, checkpoint: Checkpoint, stock: Stock, gauges: Sequence[Gauge], open_driver: OpenDriver
) -> Runtime:
    rank, config, compilers = stock.worker.rank, stock.config, Compilers()
    assignment, watch = launch.stages[rank], FileWatch(checkpoint.files_with_draft)
    if launch.libggml:
        ggml.use_build(launch.libggml)
    driver = open_driver(stock.worker.device.index or 0) if assignment.card else None
    host_memory = HostMemory(driver)
    if driver:
        host_memory.keep_margin(pinned_margin(launch))
    weights = ModelWeights(checkpoint, host_memory, stock.worker.device, assignment.ram_budget)
    config.quant_config.weights = weights
    routing_forms.apply()
    with phase("Loading the weights"):
        if stock.is_cuda:
            expert_kernels.start_compiling(compilers, weights, assignment.layers, config.model_config.dtype)
        stock.load()
        host = HostSide(launch, rank, weights, stock.runner.get_model(), config, watch)
    compute: OnCard | CpuExperts
    if driver:
        compute = _on_card(launch, stock, weights, host, driver, gauges, open_driver)
    else:
        assert host.team is not None
        compute = CpuExperts(host.store, host.team, host.routers)
    lane = compute.experts.lane if isinstance(compute, OnCard) else None
    stage = None
    if len(launch.stages) > 1:
        stage = Stage(launch.stages, rank, stock.runner, host.team, lane.wake if lane else None)
    runtime = Runtime(launch, stock, weights, host, compute, stage, compilers, _pictures(launch, checkpoint, stock))
    # vLLM builds the layers first, and what runs their experts needs to know every one of them.
    weights.run_experts = for_every_layer(runtime, compute.experts if isinstance(compute, OnCard) else compute)
    seeded_drafts.apply(accept_drafts)
    if method.is_in_use(config.speculative_config):
        dropped_drafts.apply()
    if stock.is_cuda:
        delta_net_tiles.apply()
        mamba_tiles.apply()
        if config.cache_config.cache_dtype != "auto":
            from strata_patches import wide_heads

            wide_heads.apply()
        if not config.aux_output_config.enable_return_routed_experts:  # only vLLM's router reports them
            for model in stock.models:
                fuse_decode(model, checkpoint.family)
    return runtime


def for_every_layer(runtime: Runtime, run: RunExperts) -> RunExperts:
    """The model's layers are traced, and the draft's run only the rows that it needs."""
    speculator, trace, num_trunk_layers = runtime.stock.speculator, runtime.host.trace, runtime.weights.num_trunk_layers
    run_draft = speculator.for_wanted_rows(run) if speculator else run

    def run_layer(
        layer: int, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, shared: SharedLane | None
    ) -> torch.Tensor:
        if layer >= num_trunk_layers:
            return run_draft(layer, x, ids, weights, shared)
        if trace:
            trace.record(layer, ids)
        return run(layer, x, ids, weights, shared)

    return run_layer


def _pictures(launch: Launch, checkpoint: Checkpoint, stock: Stock) -> PicturesInSteps | None:
    if not launch.pictures:
        return None
    stock.runner.get_model().get_mrope_input_positions = positions_of  # every stage needs those
    if not stock.runner.is_first_pp_rank:
        return None
    return PicturesInSteps(take_over_tower(launch.model, checkpoint, launch.pictures), stock.runner)


def _graph_tokens(graphs: CompilationConfig, host: HostSide, has_helpers: bool) -> tuple[int, int]:
    """The most for decode's kernels, and for any graph. Larger ones run as short prompts, if those can be captured."""
    store, sizes = host.store, graphs.cudagraph_capture_sizes or []
    if must_decode := has_helpers or store.has_small_ring:  # the host takes part in their prompts
        sizes = [size for size in sizes if size <= max(decode_cudagraph_capture_max_tokens(graphs), DECODE_TOKENS)]
        prompts = graphs.prefill_cudagraph_capture_token_sizes or ()
        graphs.prefill_cudagraph_capture_token_sizes = [size for size in prompts if size in sizes]
    most = max([MIN_DECODE_TOKENS, *sizes])
    is_long = most > estimates.longest_short_prompt(store.num_experts, host.top_k)
    return most if must_decode or is_long else min(most, DECODE_TOKENS), most


def _on_card(
    launch: Launch,
    stock: Stock,
    weights: ModelWeights,
    host: HostSide,
    driver: Driver,
    gauges: Sequence[Gauge],
    open_driver: OpenDriver,
) -> OnCard:
    config, assignment = stock.config, launch.stages[stock.worker.rank]
    dtype, largest_chunk = config.model_config.dtype, config.scheduler_config.max_num_batched_tokens
    cache = ExpertCache(driver, host.store, launch.cache, weights.num_trunk_layers)
    max_decode_tokens, standing_tokens = _graph_tokens(config.compilation_config, host, bool(assignment.helpers))
    lane = None
    if host.team or host.store.handle or weights.row_requests:
        max_tokens = max(max_decode_tokens, estimates.longest_short_prompt(host.store.num_experts, host.top_k))
        max_tokens = max(max_tokens, config.scheduler_config.max_num_seqs)  # the draft's layer has a row for each
        lane = HostLane(host.store, host.team, weights.host, dtype, max_tokens, host.top_k, weights.row_requests)
    sizes, cards = (
        sizes_for(host.top_k, max_decode_tokens, largest_chunk),
        zip(assignment.helpers, gauges[1:], strict=True),
    )
    helpers = open_helpers(cards, open_driver, driver, cache, weights.host, dtype, sizes, launch.cache)
    looks_ahead = assignment.disk_share > DISK_BOUND_SHARE or weights.is_pinning_limited
    helping = [each.helper for each in helpers]
    experts = GpuExperts(
        driver, cache, host.top_k, max_decode_tokens, lane, host.routers, helping, looks_ahead, standing_tokens
    )
    cost = estimates.prompt_cost(weights.checkpoint.spec, cache.prefetch_layout.num_bytes)
    memory = VramManager(driver, gauges[0], experts, assignment.cards[0].reserve, cost, largest_chunk, helpers)
    return OnCard(driver, experts, memory)
