from dataclasses import replace

import gguf
import numpy as np

from benchmarks.pack.spec import PackSpec
from benchmarks.pack.writer import write_pack


def test_zero_experts_changes_only_that_layers_routed_experts(tmp_path):
    spec = PackSpec("q4_k_xl", layers=4, experts=10, vocab=1024, mtp="none", ple_rows=1024)
    paths = tmp_path / "right.gguf", tmp_path / "zeroed.gguf"
    write_pack(paths[0], spec)
    write_pack(paths[1], replace(spec, zero_experts=2))
    pairs = zip(*(gguf.GGUFReader(path).tensors for path in paths), strict=True)
    changed = [zeroed for right, zeroed in pairs if not np.array_equal(right.data, zeroed.data)]
    assert {tensor.name for tensor in changed} == {f"blk.2.ffn_{name}_exps.weight" for name in ("gate", "up", "down")}
    assert not any(gguf.dequantize(tensor.data, tensor.tensor_type).any() for tensor in changed)
    for path in paths:  # pytest keeps its folders, and these take a gigabyte
        path.unlink()
