"""vLLM's features that do not work with Strata, refused by name."""

import os
from typing import Any

from vllm import envs
from vllm.config import CUDAGraphMode

from strata_kernels.pooled.layout import LEAST_BLOCK
from strata_vllm.errors import StrataError
from strata_vllm.launch.settings import Settings

_BY_LAYERS = "Strata spreads a model by layers, on vLLM's own processes"
_ONE_ENDPOINT = "replicas share one endpoint, and --nnodes, --node-rank and --master-addr put them on several machines"
_OWN_STAGES = "--strata-gpus and --strata-split make the stages"
_OWN_WEIGHTS = "Strata loads and places the weights itself"
_OWN_KERNELS = "Strata's own kernels compute the experts"
_ONE_BATCH = "a layer's experts are fetched for one batch at a time"
_OWN_TOWER = "Strata itself scales pictures and runs their tower, and takes no other media"
_GENERATES = "Strata serves models that generate text"
_OWN_CHUNK = "memory sets it for each step, up to --max-num-batched-tokens"
_NO_ADAPTERS = "adapters cannot be applied to packed weights"
_NO_CONNECTORS = "a connector cannot follow KV pages that come and go"
_OWN_GRAPHS = "decode steps get whole graphs, and prompts of up to 64 tokens pieces, with no torch.compile"

# Argument: the values that are harmless, and why others are not.
_ARGUMENTS: dict[str, tuple[tuple[Any, ...], str]] = {
    "tensor_parallel_size": ((1,), _BY_LAYERS),
    "pipeline_parallel_size": ((1,), _OWN_STAGES),
    "data_parallel_rank": ((), _ONE_ENDPOINT),
    "data_parallel_start_rank": ((), _ONE_ENDPOINT),
    "data_parallel_address": ((), _ONE_ENDPOINT),
    "data_parallel_backend": (("mp",), _BY_LAYERS),
    "data_parallel_external_lb": ((False,), _ONE_ENDPOINT),
    "data_parallel_hybrid_lb": ((False,), _ONE_ENDPOINT),
    "data_parallel_multi_port_external_lb": ((False,), _ONE_ENDPOINT),
    "enable_prefill_hold": ((False,), "replicas take their steps apart"),
    "prefill_context_parallel_size": ((1,), _BY_LAYERS),
    "decode_context_parallel_size": ((1,), _BY_LAYERS),
    "enable_expert_parallel": ((False,), _BY_LAYERS),
    "enable_elastic_ep": ((False,), _BY_LAYERS),
    "enable_eplb": ((False,), _BY_LAYERS),
    "enable_fault_tolerance": ((False,), _BY_LAYERS),
    "distributed_executor_backend": (("uni", "mp"), _BY_LAYERS),
    "device_ids": ((), "--strata-gpus chooses the card"),
    "gpu_memory_utilization": ((), "--strata-gpus 0:SIZE sets a cap, and --strata-reserve what stays free"),
    "enable_extensible_kv_cache": ((False,), "Strata grows the KV cache itself"),
    "enable_dbo": ((False,), _ONE_BATCH),
    "ubatch_size": ((0, 1), _ONE_BATCH),
    "moe_backend": (("auto",), _OWN_KERNELS),
    "monokernel": ((False,), _OWN_KERNELS),
    "model_impl": (("auto", "vllm"), "Strata runs vLLM's own model classes"),
    "runner": (("auto", "generate"), _GENERATES),
    "convert": (("auto", "none"), _GENERATES),
    "enable_mm_embeds": ((False,), _OWN_TOWER),
    "mm_encoder_only": ((False,), _OWN_TOWER),
    "mm_processor_kwargs": (({},), _OWN_TOWER),
    "media_io_kwargs": (({},), _OWN_TOWER),
    "ec_transfer_config": ((), _OWN_TOWER),
    "quantization": ((), _OWN_WEIGHTS),
    "quantization_config": ((), _OWN_WEIGHTS),
    "load_format": (("auto", "safetensors"), _OWN_WEIGHTS),
    "cpu_offload_gb": ((0,), _OWN_WEIGHTS),
    "offload_group_size": ((0,), _OWN_WEIGHTS),
    "offload_backend": (("auto",), _OWN_WEIGHTS),
    "enable_sleep_mode": ((False,), _OWN_WEIGHTS),
    "enable_cumem_allocator": ((False,), _OWN_WEIGHTS),
    "weight_transfer_config": ((), _OWN_WEIGHTS),
    "model_share_config": ((), _OWN_WEIGHTS),
    "release_weight_page_cache": ((False,), _OWN_WEIGHTS),
    "lora_modules": (([],), _NO_ADAPTERS),
    "enable_tower_connector_lora": ((False,), _NO_ADAPTERS),
    "enable_lora": ((False,), _NO_ADAPTERS),
    "kv_transfer_config": ((), _NO_CONNECTORS),
    "kv_offloading_size": ((), _NO_CONNECTORS),
}


def refuse_unsupported(args: Any) -> None:
    for name, (harmless, reason) in _ARGUMENTS.items():
        value = getattr(args, name, None)
        if value is not None and value not in harmless:
            _refuse(f"--{name.replace('_', '-')}", reason)
    limits = [limit for modality, limit in args.limit_mm_per_prompt.items() if modality != "image"]
    if any(limit.get("count", 1) if isinstance(limit, dict) else limit for limit in limits):
        _refuse("--limit-mm-per-prompt above 0 for other than image", _OWN_TOWER)
    if args.compilation_config.mode:
        _refuse("torch.compile (--compilation-config mode)", "it would find nothing to fuse")
    if args.compilation_config.cudagraph_mode in (CUDAGraphMode.PIECEWISE, CUDAGraphMode.FULL):
        _refuse(f"--compilation-config cudagraph_mode {args.compilation_config.cudagraph_mode.name}", _OWN_GRAPHS)
    if args.attention_config.hisparse_config:
        _refuse("--attention-config hisparse_config", "--strata-kv-resident pages KV to RAM")
    if envs.VLLM_USE_RUST_FRONTEND:
        _refuse("VLLM_USE_RUST_FRONTEND", "that server runs no plugins")
    if envs.VLLM_BATCH_INVARIANT:
        _refuse("VLLM_BATCH_INVARIANT", "the batch and the cache decide which kernel computes an expert")
    _refuse_draft_models(args)


def refuse_with_gpu(args: Any) -> None:
    if args.dtype in ("float", "float32"):
        raise StrataError("--dtype float32 works only with no GPU. Leave it out, or use bfloat16 or float16.")
    if args.enable_chunked_prefill is False:
        _refuse("On a GPU, --no-enable-chunked-prefill", "a prompt is cut to the memory that it can borrow")
    if args.max_num_scheduled_tokens:
        _refuse("On a GPU, --max-num-scheduled-tokens", _OWN_CHUNK)


def refuse_with_pools(args: Any, settings: Settings) -> None:
    in_blocks = "its KV holds a block's last tokens, so it cannot be cut anywhere else"
    for is_given, name, reason in (
        (args.dtype not in ("auto", "bfloat16"), f"--dtype {args.dtype}", "it runs in bfloat16"),
        (args.kv_cache_dtype not in ("auto", "bfloat16"), "--kv-cache-dtype", "its KV is in bfloat16"),
        (
            (args.block_size or 0) % LEAST_BLOCK,
            f"--block-size {args.block_size}",
            f"it takes multiples of {LEAST_BLOCK}",
        ),
        (args.prefix_match_unit, "--prefix-match-unit", in_blocks),
        (settings.disk_cache, "--strata-disk-cache", in_blocks),
    ):
        if is_given:
            raise StrataError(f"{name} does not work with this model: {reason}. Leave it out.")


def _refuse(feature: str, reason: str) -> None:
    raise StrataError(f"{feature} does not work with Strata: {reason}. Leave it out.")


def _refuse_draft_models(args: Any) -> None:
    """MTP has become Strata's own flags by now."""
    given = [name for name in ("speculative_config", "spec_method", "spec_model", "spec_tokens") if getattr(args, name)]
    if given and (args.spec_method or (args.speculative_config or {}).get("method")) not in ("ngram", "ngram_gpu"):
        raise StrataError(
            f"--{given[0].replace('_', '-')} works with Strata only for the methods mtp, ngram and ngram_gpu: "
            "it loads no separate draft model."
        )


def refuse_with_stages(args: Any, settings: Settings) -> None:
    for is_given, name, reason in (
        (settings.trace, "--strata-trace", "a trace holds every layer of each step"),
        (os.environ.get("VLLM_PP_LAYER_PARTITION"), "VLLM_PP_LAYER_PARTITION", "--strata-split sets the cuts"),
        (args.distributed_executor_backend == "uni", "--distributed-executor-backend uni", "each is a process"),
        (args.async_scheduling is False, "--no-async-scheduling", "they overlap their steps"),
        (args.max_num_scheduled_tokens, "--max-num-scheduled-tokens", _OWN_CHUNK),
    ):
        if is_given:
            raise StrataError(f"{name} does not work with several stages: {reason}. Leave it out, or use one card.")
