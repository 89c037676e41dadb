"""Build qwen4_exp's n-gram table from a class of ours.

The model picks the table's class from a fixed list. With offloading off it picks the one replaced here.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from vllm.models.qwen4_exp.nvidia import ngram_embedding

from strata_patches.replace import swapped

StockTable = ngram_embedding.Qwen4ExpPLEEmbedding  # what ours derives from


@contextmanager
def built_from(table_class: type) -> Iterator[None]:
    with swapped(ngram_embedding, "Qwen4ExpPLEDeviceEmbedding", table_class):
        yield
