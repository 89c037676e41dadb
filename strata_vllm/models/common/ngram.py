"""qwen4exp's per-layer embedding (PLE): a table of rows that hashes of the last few tokens select."""

import itertools
from typing import Any

from strata_vllm.errors import StrataError
from strata_vllm.formats.gguf.header import FileTensor
from strata_vllm.formats.gguf.inventory import Inventory
from strata_vllm.formats.gguf.metadata import MAX_INTEGER, Metadata
from strata_vllm.formats.gguf.shards import NGRAM_TABLE

ROW_MULTIPLE = 128


def ngram_config(keys: Metadata, layer_types: list[str], vocab_size: int) -> dict[str, Any]:
    if "ple.layers" not in keys:
        return {"ple_layer_ids": []}
    (layer,) = keys.array("ple.layers", int, 1)
    if not 0 <= layer < len(layer_types) or layer_types[layer] != "linear_attention":
        raise keys.invalid("ple.layers", "a linear-attention layer")
    sizes = _head_sizes(keys)
    config = {
        "ple_layer_ids": [layer + 1],
        "ngram_size": keys.integer("ple.ngram_size"),
        "heads_per_ngram": keys.integer("ple.heads_per_ngram"),
        "ple_conv_kernel_size": keys.integer("ple.conv_kernel"),
        "ple_embed_dim": keys.integer("embedding_length_per_layer_input") * len(sizes),
        "ngram_vocab_size_base": sizes[0],  # the sizes are the primes from the base up
        "make_ngram_vocab_size_divisible_by": ROW_MULTIPLE,
        "split_ngram_parts": 128,
        # The hash starts afresh at this token. It is not the token that ends a chat turn.
        "eos_token_id": keys.integer("ple.eos_token_id", least=0, most=vocab_size - 1),
    }
    if "ple.image_token_id" in keys:
        config["image_token_id"] = keys.integer("ple.image_token_id", least=0)
    return config


def ngram_buffers(keys: Metadata) -> dict[str, list[int]]:
    """The hash's constants. They need all 64 bits, so they must never pass through floats."""
    sizes = _head_sizes(keys)
    offsets = [0, *itertools.accumulate(sizes[:-1])]
    if keys.array("ple.head_offsets", int) != offsets:
        raise keys.invalid("ple.head_offsets", "the running sums of ple.head_vocab_sizes")
    multipliers = keys.array("ple.layer_multipliers", int, keys.integer("ple.ngram_size"))
    if not all(0 <= multiplier < 1 << 63 for multiplier in multipliers):
        raise keys.invalid("ple.layer_multipliers", "integers of at most 63 bits")
    prefix = f"model.layers.{keys.array('ple.layers', int)[0]}.ple.ple_embedding."
    buffers = {"layer_multipliers": multipliers, "ngram_heads_offsets": offsets, "ngram_heads_vocab_sizes": sizes}
    return {prefix + name: values for name, values in buffers.items()}


def take_ngram_table(inventory: Inventory, keys: Metadata) -> FileTensor:
    if NGRAM_TABLE not in inventory:
        raise StrataError(
            f"{keys.path} lacks the n-gram table, {NGRAM_TABLE}. "
            "Strata does not join the outputs of --no-ple and --ple-only: convert the model without these options."
        )
    rows = sum(_head_sizes(keys))
    return inventory.take(NGRAM_TABLE, (rows + -rows % ROW_MULTIPLE, keys.integer("embedding_length_per_layer_input")))


def _head_sizes(keys: Metadata) -> list[int]:
    num_heads = (keys.integer("ple.ngram_size", least=2) - 1) * keys.integer("ple.heads_per_ngram")
    sizes = keys.array("ple.head_vocab_sizes", int, num_heads)
    if not all(0 < size <= MAX_INTEGER for size in sizes):
        raise keys.invalid("ple.head_vocab_sizes", f"sizes from 1 to {MAX_INTEGER:,}")
    return sizes
