"""Compile vLLM's attention for a card that is not here: `python -m tests.support.cross_compile_attention SM SHAPE ...`.

Its tiles are fixed, so one that is too large ends the server. Prints a JSON line per kernel with its shared memory.
vLLM asks NVML for the card, so this needs the environment of `stand_in_machine`.
"""

import json
import sys
from contextlib import nullcontext
from typing import NamedTuple

import torch

from tests.support.cross_compile import compile_instead_of_launching

BLOCK, SEGMENTS = 16, 16


class Heads(NamedTuple):
    queries: int
    keys: int
    size: int
    window: int = 0
    has_sinks: bool = False


# As published.
SHAPES = {
    "qwen3": Heads(32, 4, 128),
    "qwen3.6": Heads(16, 2, 256),
    "glm-4.5": Heads(96, 8, 128),
    "gpt-oss": Heads(64, 8, 64, 128, has_sinks=True),
    "gemma4-window": Heads(16, 8, 256, 1024),
    "gemma4-whole": Heads(16, 2, 512),
    "latent": Heads(128, 1, 576),
    "flash-next": Heads(24, 2, 256),
    "flash-next-index": Heads(4, 1, 128),
    "granite4-mamba": Heads(128, 1, 64),
}


def launch_attention(heads, dtype, kv_dtype):
    from vllm.v1.attention.ops import triton_unified_attention
    from vllm.v1.kv_cache_interface import KVQuantMode

    keys, values = torch.empty(4, heads.keys, BLOCK, 2 * heads.size, dtype=kv_dtype).transpose(1, 2).chunk(2, -1)
    ints, scale, sums = torch.empty(1, 32, dtype=torch.int32), torch.ones(1), torch.empty(8, heads.queries, SEGMENTS)
    mode = KVQuantMode.NONE if kv_dtype == dtype else KVQuantMode.FP8_PER_TENSOR
    window = heads.window - 1, 0 if heads.window else -1
    for num_tokens in (1, 300):
        for query_dtype in dict.fromkeys([dtype, kv_dtype]):  # KV with scales for each token leaves queries as they are
            out = torch.empty(num_tokens, heads.queries, heads.size, dtype=dtype)
            triton_unified_attention.unified_attention(
                out.to(query_dtype), keys, values, out, ints[0, :2], num_tokens, ints[0, :1], 4096, 0.1, True,
                window, ints, 0, None if query_dtype == dtype else scale, scale, scale,
                8, SEGMENTS, sums, sums, sums, sinks=out[0, :, 0] if heads.has_sinks else None, kv_quant_mode=mode,
            )  # fmt: skip


def launch_latent_attention(heads, dtype, kv_dtype):
    from vllm.v1.attention.ops.triton_decode_attention import decode_attention_fwd

    query, cache = torch.empty(1, heads.queries, heads.size, dtype=dtype), torch.empty(4, BLOCK, 1, heads.size)
    ints, cache, sums = torch.empty(1, 32, dtype=torch.int32), cache.to(kv_dtype), torch.empty(1, heads.queries, 4, 513)
    out, scale = query.new_empty(1, heads.queries, 512), torch.ones(1)
    decode_attention_fwd(
        query, cache, cache[..., :512], out, sums[..., 0, 0], ints, ints[0, :1], sums, 4, 0.1, BLOCK,
        k_scale=scale, v_scale=scale, is_mla=True,
    )  # fmt: skip


def launch_sparse_attention(heads, dtype, kv_dtype):
    """Each number of rows at which vLLM's tables give another tile."""
    from vllm.models.qwen4_exp.nvidia.ops.qsa import qsa_sparse_paged_attention
    from vllm.platforms import current_platform

    stored = kv_dtype if kv_dtype == dtype or current_platform.has_device_capability(89) else torch.uint8
    keys, values = torch.empty(4, heads.keys, BLOCK, 2 * heads.size, dtype=stored).transpose(1, 2).chunk(2, -1)
    for num_rows, is_prompt in [*((1 << power, False) for power in range(12)), (2048, True)]:
        out, picks = torch.empty(num_rows, heads.queries, heads.size, dtype=dtype), torch.empty(num_rows, 512).int()
        rows = torch.empty(num_rows, dtype=torch.int32)
        for places in ({"positions": rows.long(), "compress_ratio": 4}, {"valid_counts": rows}):
            qsa_sparse_paged_attention(
                out.to(kv_dtype), keys, values, picks, picks[:1], rows, is_prompt, out, 1, 1, output_gate=out, **places
            )


def launch_index(heads, dtype, kv_dtype):
    from vllm.models.qwen4_exp.nvidia.ops.qsa_indexer import _prefill_logits

    query, keys = torch.empty(300, heads.queries, heads.size), torch.empty(4, 200, 1, heads.size)
    ints, scores = torch.empty(300, dtype=torch.int32), torch.empty(300 * 64)
    _prefill_logits(query.to(dtype), keys.to(dtype), ints[None], ints[:2], ints, scores, 300, 64, 0, 300)


def launch_mamba(heads, dtype, kv_dtype):
    from vllm.model_executor.layers.mamba.ops.ssd_combined import mamba_chunk_scan_combined_varlen

    x, shared = torch.empty(256, heads.queries, heads.size, dtype=dtype), torch.empty(256, heads.keys, 128, dtype=dtype)
    starts, by_head = torch.tensor([0, 256], dtype=torch.int32), torch.empty(heads.queries)
    for states in (None, x.new_empty(1, heads.queries, heads.size, 128)):
        mamba_chunk_scan_combined_varlen(
            x, x[..., 0].clone(), by_head, shared, shared, 256, starts, starts, starts[:1], starts[:1], x,
            D=by_head, dt_bias=by_head, initial_states=states, dt_softplus=True,
        )  # fmt: skip


LAUNCHES = {
    "latent": launch_latent_attention,
    "flash-next": launch_sparse_attention,
    "flash-next-index": launch_index,
    "granite4-mamba": launch_mamba,
}


def main():
    capability, label = int(sys.argv[1]), {}
    torch.accelerator.device_index = nullcontext
    compile_instead_of_launching(
        capability,
        lambda kernel: print(
            json.dumps({**label, "kernel": kernel.name, "shared": kernel.metadata.shared}), flush=True
        ),
    )
    from strata_patches import mamba_tiles, wide_heads

    mamba_tiles.apply()
    wide_heads.apply()
    dtype = torch.bfloat16 if capability >= 80 else torch.float16
    for name in sys.argv[2:]:
        has_fp8 = name == "flash-next" or (capability >= 89 and name not in ("flash-next-index", "granite4-mamba"))
        for kv_dtype in (dtype, torch.float8_e4m3fn)[: 1 + has_fp8]:
            label = {"shape": name, "kv": str(kv_dtype)}
            LAUNCHES.get(name, launch_attention)(SHAPES[name], dtype, kv_dtype)


if __name__ == "__main__":
    main()
