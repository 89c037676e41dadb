"""What --strata-disk-cache makes of vLLM's launch."""

import os
from typing import Any, get_args

from vllm.config import KVTransferConfig, VllmConfig
from vllm.logger import init_logger

from strata_placement.sizes import format_size
from strata_vllm.conversations import identity
from strata_vllm.conversations.entries import FOLDER
from strata_vllm.errors import StrataError
from strata_vllm.launch.settings import KvType
from strata_vllm.models.common.checkpoint import Checkpoint
from strata_vllm.models.common.handover import take_over_checkpoint
from strata_vllm.spec.launch import Launch

logger = init_logger(f"vllm.{__name__}")

_FROM_BLOCKS = "it saves whole blocks of vLLM's prefix cache"


def add_connector(args: Any, checkpoint: Checkpoint, limit: int) -> None:
    for is_given, name, reason in (
        (args.enable_prefix_caching is False, "--no-enable-prefix-caching", _FROM_BLOCKS),
        (args.prefix_match_unit, "--prefix-match-unit", _FROM_BLOCKS),
        (args.mamba_block_size, "--mamba-block-size", _FROM_BLOCKS),
        (
            args.kv_cache_dtype not in get_args(KvType),
            f"--kv-cache-dtype {args.kv_cache_dtype}",
            "it stores 16 or 8 bits",
        ),
        (args.hf_config_path, "--hf-config-path", "it knows a model by its own files"),
        (callable(args.hf_overrides), "hf_overrides as a function", "it must know what they change"),
        (
            "expandable_segments:True" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", ""),
            "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
            "vLLM allows no KV connector with it",
        ),
    ):
        if is_given:
            raise StrataError(f"{name} does not work with --strata-disk-cache: {reason}. Leave one out.")
    draft = checkpoint.draft
    draft_files = [] if draft is None else draft.gguf.paths if draft.gguf else identity.model_files(checkpoint)
    args.kv_transfer_config = KVTransferConfig(
        kv_connector="DiskConnector",
        kv_connector_module_path="strata_vllm.conversations.connector",
        kv_role="kv_both",
        kv_load_failure_policy="recompute",
        kv_connector_extra_config={"limit": limit, "draft": identity.fingerprint(draft_files)},
    )


def choose_folder(config: VllmConfig) -> None:
    """Once vLLM has settled the types."""
    launch = Launch.of(config)
    if launch.disk_cache:
        description = identity.describe(take_over_checkpoint(launch.model, wants_draft=False), config)
        folder = launch.state_dir / FOLDER / identity.folder_name(description)
        config.kv_transfer_config.kv_connector_extra_config |= {"folder": str(folder), "description": description}
        logger.info("Conversations are saved in %s, up to %s in all.", folder, format_size(launch.disk_cache))
