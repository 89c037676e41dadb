"""Chooses those of vLLM's back ends that Strata is tested with. They need no CUDA toolkit, and no newer driver.

Left alone, vLLM builds FlashInfer's kernels with whichever nvcc it finds, and gives RTX 50 cards a FlashAttention that
the driver must compile. A choice that the user has made stands.
"""

import copy
import os
from typing import Any

from vllm.v1.attention.backends.registry import AttentionBackendEnum

from strata_patches import hidden_packages
from strata_placement.plan import Plan
from strata_vllm.errors import StrataError
from strata_vllm.spec.model import ModelSpec

OLDEST_WITH_FP8 = (8, 9)
_SAMPLER = "VLLM_USE_FLASHINFER_SAMPLER"
_TRITON_KV_TYPES = ("auto", "float16", "bfloat16", "fp8", "int4", "int8")  # the others have back ends of their own


def choose_backends(args: Any, has_latent_attention: bool = False) -> None:
    os.environ.setdefault(_SAMPLER, "0")
    os.environ.setdefault("VLLM_USE_DEEP_GEMM", "0")
    if "gdn_prefill_backend" not in args.additional_config:
        args.gdn_prefill_backend = args.gdn_prefill_backend or "triton"
    is_usual_kv = args.kv_cache_dtype.startswith(_TRITON_KV_TYPES)
    if is_usual_kv and not _has_chosen_attention(args):
        args.attention_backend = AttentionBackendEnum["TRITON_MLA" if has_latent_attention else "TRITON_ATTN"]

    needs_compilers = any(name in _chosen_names(args) for name in ("flashinfer", "cutedsl", "b12x"))
    if needs_compilers or os.environ[_SAMPLER] != "0" or not is_usual_kv:
        return
    hidden_packages.apply(["flashinfer", "cutlass"])
    args.kernel_config = copy.deepcopy(args.kernel_config)
    args.kernel_config.enable_cutedsl_warmup = False


def check_kv_type(args: Any, spec: ModelSpec, plan: Plan) -> None:
    """Sparse attention decodes fp8 by itself, on any card."""
    kv_type, card = args.kv_cache_dtype, min((stage.card for stage in plan.stages), key=lambda c: c.gpu.capability)
    if not kv_type.startswith("fp8"):
        return
    if spec.sparse_attention_group and not plan.has_cards:
        raise StrataError(
            f"--kv-cache-dtype {kv_type} needs a GPU for this model: vLLM's sparse attention reads it with the card's "
            "own instructions. Leave it out."
        )
    lacks_fp8 = plan.has_cards and card.gpu.capability < OLDEST_WITH_FP8 and not spec.sparse_attention_group
    if lacks_fp8 and not _has_chosen_attention(args):
        raise StrataError(
            f"--kv-cache-dtype {kv_type} needs an RTX 40 card or newer for this model, and {card} is older. Leave it "
            "out. With a CUDA 13 toolkit installed, you can instead add --attention-backend FLASHINFER."
        )


def _has_chosen_attention(args: Any) -> bool:
    return bool(args.attention_backend or args.attention_config.backend)


def _chosen_names(args: Any) -> str:
    """Of every back end that the arguments name."""
    groups = args, args.attention_config, args.kernel_config
    settings = [item for group in map(vars, groups) for item in group.items()] + [*args.additional_config.items()]
    return " ".join(str(value) for name, value in settings if "backend" in name and "all2all" not in name).lower()
