"""Checks the model and the machine, and sets those of vLLM's arguments that the user left open."""

import copy
import os
from typing import Any

from vllm.config import CompilationMode, CUDAGraphMode, EngramConfig, VllmConfig

from strata_patches import open_streams, tokenizer_copies
from strata_placement.ledger import LARGEST_CHUNK
from strata_vllm.device.cards import Card
from strata_vllm.errors import StrataError
from strata_vllm.launch import assigning, disk_cache, drafting, fit, planning, shown_cards
from strata_vllm.launch.backends import choose_backends
from strata_vllm.launch.model import open_model, set_model
from strata_vllm.launch.needs import check_needs
from strata_vllm.launch.platform import use_cpu
from strata_vllm.launch.scheduling import choose_scheduler
from strata_vllm.launch.settings import KEY, Settings
from strata_vllm.launch.unsupported import refuse_unsupported, refuse_with_gpu, refuse_with_stages
from strata_vllm.models.common.checkpoint import Checkpoint
from strata_vllm.monitoring import exposition
from strata_vllm.spec.launch import Assignment, write_assignments
from strata_vllm.system import refusals

GPU_REQUESTS, CPU_REQUESTS = 16, 4
CPU_CONTEXT, CPU_CHUNK = 32768, 512
GRAPH_SIZES = (1, 2, 4, 8, 16, 32, 64)  # each graph costs VRAM, and padding routes nowhere
DRAFTED_GRAPH_SIZES = (1, 4, 8, 16, 64)  # in requests

Placed = tuple[Checkpoint, list[Assignment]]  # the checkpoint has its draft if that is used


def prepare(args: Any) -> None:
    """`args` is vLLM's EngineArgs, or the namespace that becomes it."""
    drafting.adopt_speculative_config(args)
    settings = Settings.parse(args.additional_config[KEY])
    refuse_unsupported(args)
    check_needs(settings)
    cards = fit.offered_cards(settings)
    if cards:
        refuse_with_gpu(args)
    if len(cards) < 2:
        fit.check_unplanned(settings, cards[0] if cards else None)
    checkpoint = open_model(args, settings)
    planned = _place_by_plan(args, checkpoint, settings, cards) if len(cards) > 1 else None
    checkpoint, assignments = planned or _place_unplanned(args, checkpoint, settings)
    if len(assignments) > 1:
        refuse_with_stages(args, settings)
    if settings.disk_cache:
        disk_cache.add_connector(args, checkpoint, settings)
    set_model(args, checkpoint, settings)
    args.additional_config |= write_assignments(assignments)
    if cards:
        choose_backends(args, checkpoint, _show_oldest_card(assignments))
        _set_gpu_defaults(args, has_draft=checkpoint.draft is not None)
    else:
        _set_cpu_defaults(args, checkpoint)
    if len(assignments) > 1:
        _set_stages(args, len(assignments))
    if checkpoint.config.get("ple_layer_ids") and (checkpoint.gguf or args.engram_config is None):
        # A GGUF table has a class of its own. One in safetensors is too large to pin, so it stays in its files.
        in_files = bool(cards) and not checkpoint.gguf
        args.engram_config = EngramConfig(cpu_offload=in_files, disk_offload=in_files)


def finish(config: VllmConfig) -> VllmConfig:
    """What depends on choices that vLLM has now made."""
    exposition.share_with_workers()
    refusals.collect_in(exposition.workers_folder())
    disk_cache.choose_folder(config)
    open_streams.apply()
    tokenizer_copies.apply()
    # Unset, SIGTERM kills the engine at once, before it has saved its profile and the last conversation.
    os.environ.setdefault("VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS", "8")
    choose_scheduler(config.scheduler_config)
    return config


def _place_unplanned(args: Any, checkpoint: Checkpoint, settings: Settings) -> Placed:
    card = fit.choose_card(settings)
    if card:
        fit.check_card(card, checkpoint, settings, args)
    fit.check_host(checkpoint, settings, has_gpu=card is not None)
    checkpoint = drafting.add_draft(args, checkpoint, settings, card)
    if split := settings.placement.split:
        return checkpoint, assigning.assign_split(split, checkpoint, settings)
    return checkpoint, assigning.assign_whole(checkpoint, settings, card)


def _place_by_plan(args: Any, checkpoint: Checkpoint, settings: Settings, cards: list[Card]) -> Placed | None:
    fit.check_dtype(args)
    fit.check_host(checkpoint, settings, has_gpu=True)
    drafted = drafting.find_draft(checkpoint, settings)
    plan = planning.plan_for_server(args, drafted, settings, cards)
    if plan is None:
        return None
    if plan.draft_tokens:
        checkpoint = drafted
        drafting.use_draft(args, drafted, plan.draft_tokens)
    if len(plan.stages) > 1:  # shorter chunks than memory allows let the stages overlap
        args.max_num_batched_tokens = args.max_num_batched_tokens or max(plan.prefill_chunk, args.max_num_seqs or 0)
    return checkpoint, assigning.assign_plan(plan, checkpoint, settings, cards)


def _set_stages(args: Any, num_stages: int) -> None:
    from strata_vllm.engine.executor import StageExecutor  # only once the platform and the cards are chosen

    args.pipeline_parallel_size, args.distributed_executor_backend = num_stages, StageExecutor
    # vLLM's limit counts a step's time in the queue, and each stage has a monitor that knows a stall from slow work.
    os.environ.setdefault("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "3600")


def _show_oldest_card(assignments: list[Assignment]) -> Card:
    """vLLM goes by device 0. What it settles before the stages start, such as the dtype, must suit the oldest one."""
    stages = [(each.card.card, each.visible_devices) for each in assignments if each.card]
    oldest, devices = min(stages, key=lambda stage: stage[0].capability)
    shown_cards.show_only(devices)
    return oldest


def _set_gpu_defaults(args: Any, has_draft: bool) -> None:
    os.environ.setdefault("VLLM_SPARSE_INDEXER_MAX_LOGITS_MB", "128")  # borrowed by every prompt
    if args.worker_cls == "auto":
        args.worker_cls = "strata_vllm.engine.gpu_worker.GpuWorker"
    args.max_model_len = args.max_model_len or -1  # the model's own, or as much of it as fits
    args.max_num_seqs = args.max_num_seqs or GPU_REQUESTS
    args.max_num_batched_tokens = args.max_num_batched_tokens or LARGEST_CHUNK
    args.enable_extensible_kv_cache = False
    args.enable_flashinfer_autotune = False  # it tunes none of our layers, and runs a whole chunk to find that out

    # Prompts borrow their memory, which a graph would keep. Nor is there anything left for torch.compile to fuse.
    compilation = args.compilation_config = copy.deepcopy(args.compilation_config)
    compilation.mode = CompilationMode.NONE
    if compilation.cudagraph_mode != CUDAGraphMode.NONE:
        compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
    if compilation.cudagraph_capture_sizes or args.cudagraph_capture_sizes:
        return
    window = 1 + (args.speculative_config or {}).get("num_speculative_tokens", 0)
    if not has_draft:
        compilation.cudagraph_capture_sizes = _graph_sizes(GRAPH_SIZES, args.max_num_seqs * window)
    elif not compilation.decode_cudagraph_capture_request_sizes:  # each length of window gets each of these
        compilation.decode_cudagraph_capture_request_sizes = _graph_sizes(DRAFTED_GRAPH_SIZES, args.max_num_seqs)
        compilation.max_decode_cudagraph_capture_tokens = GRAPH_SIZES[-1]


def _graph_sizes(sizes: tuple[int, ...], wanted: int) -> list[int]:
    largest = min(wanted, sizes[-1])
    return [*(size for size in sizes if size < largest), largest]


def _set_cpu_defaults(args: Any, checkpoint: Checkpoint) -> None:
    if checkpoint.config.get("indexer_budget") and args.kv_cache_dtype.startswith("fp8"):
        raise StrataError(
            f"--kv-cache-dtype {args.kv_cache_dtype} needs a GPU for this model: vLLM's sparse attention reads it with "
            "the card's own instructions. Leave it out."
        )
    use_cpu()
    if args.worker_cls == "auto":
        args.worker_cls = "strata_vllm.device.cpu.worker.CpuWorker"
    args.max_model_len = args.max_model_len or min(
        CPU_CONTEXT, checkpoint.config.get("max_position_embeddings", CPU_CONTEXT)
    )
    args.max_num_seqs = args.max_num_seqs or CPU_REQUESTS
    args.max_num_batched_tokens = args.max_num_batched_tokens or CPU_CHUNK
    args.enforce_eager = True
