"""Sets vLLM's arguments to what has been decided, where the user left them open."""

import copy
import math
import os
from operator import itemgetter
from typing import Any

from vllm.config import CompilationMode, CUDAGraphMode, EngramConfig, VllmConfig
from vllm.config.utils import is_runtime_default

from strata_patches import tokenizer_copies
from strata_placement.cards import OLDEST_WITH_BFLOAT16
from strata_placement.cost.calibration import DISK_BOUND_SHARE
from strata_placement.ledger import DECODE_TOKENS, DRAFTED_GRAPH_SIZES, GRAPH_SIZES, PROMPT_GRAPH_SIZES, graph_sizes
from strata_placement.plan import Plan, Stage
from strata_placement.rig import Capability
from strata_vllm.launch import command_line, disk_cache, drafting, pictures, replicas, shown_cards
from strata_vllm.launch.assigning import make_launch
from strata_vllm.launch.backends import choose_backends
from strata_vllm.launch.deciding import decide
from strata_vllm.launch.platform import use_cpu
from strata_vllm.launch.scheduling import choose_scheduler
from strata_vllm.launch.settings import Settings
from strata_vllm.models.common.checkpoint import Checkpoint
from strata_vllm.models.common.handover import hand_over_checkpoint
from strata_vllm.monitoring import exposition
from strata_vllm.spec.launch import Launch
from strata_vllm.spec.model import ModelSpec
from strata_vllm.system import refusals


def prepare(args: Any, settings: Settings) -> ModelSpec:
    """`args` is vLLM's EngineArgs, or the namespace that becomes it."""
    settings = pictures.adopt_vllms_flags(args, drafting.adopt_speculative_config(args, settings))
    checkpoint, plans = decide(args, settings)
    if settings.disk_cache:
        disk_cache.add_connector(args, checkpoint, settings.disk_cache)
    files = hand_over_checkpoint(checkpoint, args.hf_overrides if checkpoint.overrides else None)
    launches = [make_launch(plan, files, settings, args.node_rank, args.data_parallel_size > 1) for plan in plans]
    told = {"pictures": pictures.describe(args, checkpoint, settings)}
    launches = [each.model_copy(update=told) for each in launches]
    # The context is fitted to the one that is attached here.
    min(launches, key=lambda each: each.kv_paging.ram_tokens if each.kv_paging else math.inf).attach(args)
    plan = max(plans, key=lambda each: each.largest_chunk)  # in all else that vLLM is told, they are alike
    _set_model(args, checkpoint, settings, plan.has_cards)
    if plan.draft_tokens:
        drafting.use_draft(args, checkpoint, plan.draft_tokens)
    if args.worker_cls == "auto":
        args.worker_cls = "strata_vllm.engine.worker.StrataWorker"
    args.max_num_seqs = plan.max_num_seqs
    args.max_num_batched_tokens = args.max_num_batched_tokens or max(plan.largest_chunk, plan.max_num_seqs)
    shown_devices = []
    if plan.has_cards:
        # vLLM goes by device 0. What it settles before the stages start, such as the dtype, must suit the oldest one.
        oldest = [_oldest_stage(*pair, args.node_rank) for pair in zip(plans, launches, strict=True)]
        shown_devices = [devices for _, devices in oldest]
        shown_cards.show_only(min(oldest, key=itemgetter(0))[1])
        lacks_bfloat16 = any(stage.card.gpu.capability < OLDEST_WITH_BFLOAT16 for stage in plan.stages)
        if plan.nodes and lacks_bfloat16 and args.dtype == "auto":
            args.dtype = "float16"  # that card may be on another machine
        choose_backends(args, checkpoint.spec.has_latent_attention)
        _set_gpu_defaults(args, [stage for each in plans for stage in each.stages])
    else:
        _set_cpu_defaults(args, plan, checkpoint.spec)
    if len(plan.stages) > 1:
        _set_stages(args, len(plan.stages))
    if args.data_parallel_size > 1:
        replicas.start_apart(args, launches, shown_devices)
    if args.node_rank:
        from strata_patches import headless_exit

        headless_exit.apply(command_line.note_start, refusals.why_ended)
    return checkpoint.spec


def finish(config: VllmConfig) -> VllmConfig:
    """What depends on choices that vLLM has now made."""
    exposition.share_with_workers()
    refusals.collect_in(exposition.workers_folder())
    fit_context_to_ram(config)
    pictures.admit(config)
    disk_cache.choose_folder(config)
    tokenizer_copies.apply()
    # Unset, SIGTERM kills the engine at once, before it has saved its profile and the last conversation.
    os.environ.setdefault("VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS", "8")
    choose_scheduler(config.scheduler_config)
    return config


def fit_context_to_ram(config: VllmConfig) -> None:
    """vLLM fits it to all the blocks, but paged KV cannot have those on the card."""
    if paging := Launch.of(config).kv_paging:
        config.model_config.max_model_len = min(config.model_config.max_model_len, paging.ram_tokens)


def _oldest_stage(plan: Plan, launch: Launch, node: int) -> tuple[Capability, str]:
    """Of those on this machine: its card's capability, and its devices."""
    stages = zip(plan.stages, launch.stages, strict=True)
    own = [(stage.card.gpu.capability, told.visible_devices) for stage, told in stages if told.node in (None, node)]
    return min(own, key=itemgetter(0))


def _set_model(args: Any, checkpoint: Checkpoint, settings: Settings, has_cards: bool) -> None:
    args.served_model_name = args.served_model_name or [args.model]
    args.quantization, args.language_model_only, args.revision = "strata", True, None
    checkpoint.family.fit_arguments(args)
    args.hf_overrides = checkpoint.overrides_for_vllm or args.hf_overrides
    if checkpoint.gguf:
        args.model, args.load_format = str(checkpoint.gguf.write_model_folder(settings.state_dir)), "strata_gguf"
    else:
        args.model, args.load_format = str(checkpoint.path), "strata_safetensors"
    if checkpoint.spec.has_ngram_table and (checkpoint.ngram_table or args.engram_config is None):
        # A packed table has a class of its own. One of floats is too large to pin, so it stays in its files.
        in_files = has_cards and not checkpoint.ngram_table
        args.engram_config = EngramConfig(cpu_offload=in_files, disk_offload=in_files)


def _set_stages(args: Any, num_stages: int) -> None:
    from strata_vllm.engine.executor import StageExecutor  # only once the platform and the cards are chosen

    args.pipeline_parallel_size, args.distributed_executor_backend = num_stages, StageExecutor
    if args.nnodes > 1:
        from strata_patches import multi_node

        args.distributed_executor_backend = "mp"
        multi_node.apply(StageExecutor)
    # vLLM's limit counts a step's time in the queue, and each stage has a monitor that knows a stall from slow work.
    os.environ.setdefault("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "3600")


def _set_gpu_defaults(args: Any, stages: list[Stage]) -> None:
    is_disk_bound = any(stage.disk_share > DISK_BOUND_SHARE for stage in stages)
    os.environ.setdefault("VLLM_SPARSE_INDEXER_MAX_LOGITS_MB", "128")  # borrowed by every prompt
    args.max_model_len = args.max_model_len or -1  # the model's own, or as much of it as fits
    args.enable_extensible_kv_cache = False
    args.enable_flashinfer_autotune = False  # it tunes none of our layers, and runs a whole chunk to find that out

    compilation = args.compilation_config = copy.deepcopy(args.compilation_config)
    compilation.mode = CompilationMode.NONE  # there is nothing left for torch.compile to fuse
    # A prompt's reads from disk can outlast a graph's patience. vLLM drops the pieces for a model that it cannot cut.
    if is_runtime_default(compilation.cudagraph_mode):
        compilation.cudagraph_mode = (
            CUDAGraphMode.FULL_DECODE_ONLY if is_disk_bound else CUDAGraphMode.FULL_AND_PIECEWISE
        )
    if compilation.cudagraph_capture_sizes or args.cudagraph_capture_sizes:
        return
    if not compilation.decode_cudagraph_capture_request_sizes:
        sizes = DRAFTED_GRAPH_SIZES if args.speculative_config else GRAPH_SIZES
        compilation.decode_cudagraph_capture_request_sizes = graph_sizes(sizes, args.max_num_seqs)
        compilation.max_decode_cudagraph_capture_tokens = DECODE_TOKENS
    if not compilation.prefill_cudagraph_capture_token_sizes:  # longer prompts borrow memory, which a graph would keep
        most = min(args.max_num_batched_tokens, *(stage.standing_tokens for stage in stages))
        compilation.prefill_cudagraph_capture_token_sizes = graph_sizes(PROMPT_GRAPH_SIZES, most)


def _set_cpu_defaults(args: Any, plan: Plan, spec: ModelSpec) -> None:
    use_cpu()
    if not args.max_model_len and plan.context != spec.context:  # the model's own is left to vLLM
        args.max_model_len = plan.context
    args.enforce_eager = True
