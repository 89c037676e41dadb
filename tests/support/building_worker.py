"""A worker that builds the model for a stand-in card with no memory behind it, prints what it chose, and ends."""

import json
import os
import sys
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.model_executor.model_loader import get_model_loader
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

from strata_patches import before_hopper, routing_forms, uncompiled
from strata_vllm.device.host_memory import HostMemory
from strata_vllm.engine.worker import StrataWorker
from strata_vllm.layers.weights import ModelWeights
from strata_vllm.models.common.handover import take_over_checkpoint
from tests.support.stand_in_machine import MARK

META = torch.device("meta")


class BuildingWorker(StrataWorker):
    def init_device(self):
        checkpoint, config = take_over_checkpoint(self.read_launch().model, wants_draft=False), self.vllm_config
        checkpoint.family.patch_vllm(has_gpu=True)
        uncompiled.apply()
        routing_forms.apply()
        before_hopper.apply(before_hopper.ROUTER)
        config.quant_config.weights = ModelWeights(checkpoint, HostMemory(None), META, ram_budget=0)
        with set_current_vllm_config(config):
            init_distributed_environment(1, 0, self.distributed_init_method, 0, "gloo")
            ensure_model_parallel_initialized(1, 1)
            config.device_config.device = META
            type(current_platform).current_device = lambda _: META
            with set_default_torch_dtype(self.model_config.dtype), META, _without_cuda():
                model = get_model_loader(self.load_config).create_model(config, self.model_config)
        print(MARK + json.dumps(_choices(model)), flush=True)
        os._exit(0)


class _Inert:
    def __init__(self, *args, **kwargs):
        """Layers make streams and events as they are built, and use them only when they run."""


def _without_cuda():
    major, minor = current_platform.get_device_capability()
    card = SimpleNamespace(major=major, minor=minor, multi_processor_count=28, shared_memory_per_block_optin=99 << 10)
    inert = dict.fromkeys(("Stream", "Event", "current_stream", "set_stream"), _Inert)
    return mock.patch.multiple(torch.cuda, current_device=lambda: 0, get_device_properties=lambda *_: card, **inert)


def _choices(model):
    layers = [each for each in model.modules() if hasattr(each, "get_attn_backend")]
    prompts = [each.prefill_backend for each in layers if getattr(each, "prefill_backend", None)]
    return {
        "attention": sorted({each.get_name() for each in [*(layer.get_attn_backend() for layer in layers), *prompts]}),
        "compiled": [name for name in ("flashinfer", "cutlass", "tilelang", "deep_gemm") if sys.modules.get(name)],
    }
