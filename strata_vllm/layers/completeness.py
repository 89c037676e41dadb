"""Every parameter is loaded, or the start is refused by its name. vLLM's own check skips any layer with a method."""

import re
from collections.abc import Collection, Iterator
from typing import Any

import torch
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import StackedColumnParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from strata_vllm.errors import StrataError
from strata_vllm.formats.gguf.header import DOWNLOAD_AGAIN
from strata_vllm.formats.quoting import quote_all
from strata_vllm.layers.embedding import BorrowedMethod
from strata_vllm.layers.weights import ModelWeights

_INDEXER = {"indexer.index_qk_proj.": ("qkv_proj.", 3)}  # sparse attention stacks it with a mapper of its own
_NUMBERS: dict[int | str, int] = {"q": 0, "k": 1, "v": 2}


def require_loaded(model: torch.nn.Module, loaded: Collection[str] | None, weights: ModelWeights) -> None:
    """`loaded` is what the model's `load_weights` returned."""
    draft = weights.checkpoint.draft if weights.is_loading_draft else None
    source = (draft or weights.checkpoint).path
    if loaded is None:
        raise StrataError(
            f"vLLM's {type(model).__name__} does not say which tensors it loaded, so Strata cannot tell whether "
            f"{source} is whole. Serve it without --plugin strata."
        )
    if missing := list(dict.fromkeys(_missing(model, loaded))):
        missing = [re.sub(r"^model\.(?!embed_tokens)", "mtp.", name) for name in missing] if draft else missing
        raise StrataError(f"{source} lacks tensors that the model needs: {quote_all(missing)}. {DOWNLOAD_AGAIN}")


def _missing(model: torch.nn.Module, loaded: Collection[str]) -> Iterator[str]:
    # Tied parameters are one object under two names, of which one is loaded.
    settled = {id(each) for name, each in model.named_parameters(remove_duplicate=False) if name in loaded}
    for prefix, module in model.named_modules():
        for name, parameter in module.named_parameters(prefix, recurse=False):
            if id(parameter) not in settled and _comes_from_files(module, parameter):
                settled.add(id(parameter))
                stacked = module.shard_ids if isinstance(module, StackedColumnParallelLinear) else [None]
                yield from (_name_in_files(model, name, shard) for shard in stacked)
        if isinstance(module, StackedColumnParallelLinear):
            for leaf, _, shard in (name.rpartition(".") for name in module.pop_missing_shards()):
                yield _name_in_files(model, f"{prefix}.{leaf}", int(shard) if shard.isdigit() else shard)


def _comes_from_files(module: torch.nn.Module, parameter: torch.nn.Parameter) -> bool:
    if isinstance(module, RoutedExperts) and not parameter.numel():
        return False  # its method counts each expert's matrices
    if isinstance(module, ParallelLMHead) and not get_pp_group().is_last_rank:
        return False  # some models build their head on every stage
    return not (isinstance(module, VocabParallelEmbedding) and isinstance(module.quant_method, BorrowedMethod))


def _name_in_files(model: torch.nn.Module, name: str, shard: int | str | None) -> str:
    """Undoes vLLM's stacking of projections that the files hold apart, such as q, k and v, and its renaming."""
    mappers = [mapper for module in model.modules() if (mapper := getattr(module, "hf_to_vllm_mapper", None))]
    if shard is None:
        renamed = ((old, new) for mapper in mappers for old, new in mapper.orig_to_new_suffix.items())
        return next((name.removesuffix(new) + old for old, new in renamed if new and name.endswith(new)), name)
    for stacks in (*(mapper.orig_to_new_stacked for mapper in mappers), _INDEXER):
        for old, (new, shards) in stacks.items():
            if new in name and _is_among(shard, shards):
                return name.replace(new, old)
    return f"{name} (part {shard})"


def _is_among(shard: int | str, shards: Any) -> bool:
    """Beside an indexer, q, k and v are numbered."""
    return shard in shards if isinstance(shards, tuple) else _NUMBERS.get(shard, shard) == _NUMBERS.get(shards, shards)
