"""Writes a pack to disk, on all cores."""

import mmap
import multiprocessing
import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import cast

import gguf
import numpy as np

from benchmarks.pack.blocks import nbytes
from benchmarks.pack.metadata import describe
from benchmarks.pack.model import Model, Tensor
from benchmarks.pack.spec import PackSpec


def fill(path: Path, header: int, jobs: list[tuple[Tensor, int, int, int]]) -> None:
    """Write through mappings: write() calls on one file would queue on its lock."""
    with path.open("r+b") as file:
        for tensor, base, start, stop in jobs:
            first, flags = header + base + start, mmap.MAP_SHARED | mmap.MAP_POPULATE
            skip = first % mmap.ALLOCATIONGRANULARITY
            with mmap.mmap(file.fileno(), skip + stop - start, flags, offset=first - skip) as window:
                window.seek(skip)
                for at in range(start, stop, tensor.piece):
                    window.write(tensor.make(at // tensor.piece).ravel().view("u1")[: stop - at].data)


def write(path: Path, tensors: list[Tensor], add_keys: Callable[[gguf.GGUFWriter], None], header_only: bool) -> None:
    sizes = [nbytes(t.kind, *t.shape) for t in tensors]
    if not header_only and shutil.disk_usage(path.parent).free < sum(sizes) + (64 << 20):
        raise SystemExit(f"{path.parent} has no room for {sum(sizes) / 1e9:.1f} GB")
    part = path.with_name(path.name + ".part")
    out = gguf.GGUFWriter(part, "qwen4exp")
    add_keys(out)
    base, jobs = 0, []
    for tensor, size in zip(tensors, sizes, strict=True):
        kind = cast(gguf.GGMLQuantizationType, tensor.kind)  # the enum lacks Q2_0; the writer needs only the number
        out.add_tensor_info(tensor.name, tensor.shape, np.dtype("f4"), size, kind)
        jobs += [(tensor, base, at, min(at + 16 * tensor.piece, size)) for at in range(0, size, 16 * tensor.piece)]
        base += out.ggml_pad(size, 32)
    try:
        out.write_header_to_file()
        out.write_kv_data_to_file()
        out.write_ti_data_to_file()
        out.close()
        header = out.ggml_pad(part.stat().st_size, 32)
        os.truncate(part, header + base)
        count = 0 if header_only else min(16, len(os.sched_getaffinity(0)))
        fork = multiprocessing.get_context("fork")
        workers = [fork.Process(target=fill, args=(part, header, jobs[i::count])) for i in range(count)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        if any(worker.exitcode for worker in workers):
            raise SystemExit(f"writing {path} failed")
        part.replace(path)
    finally:
        part.unlink(missing_ok=True)
    print(f"{path}: {len(tensors)} tensors, {base / 1e9:.2f} GB")


def write_pack(path: Path, spec: PackSpec, header_only: bool = False) -> None:
    """Write `path`, and mtp-NAME beside it if the MTP block is separate."""
    model, inline = Model(spec), spec.mtp == "inline"
    tensors = [*model.vocabulary(), *model.trunk(), *(model.mtp() if inline else ())]
    write(path, tensors, partial(describe, spec=spec, mtp=inline, ple=True), header_only)
    if spec.mtp == "separate":
        tensors = [*model.vocabulary(), *model.mtp()]
        write(
            path.with_name(f"mtp-{path.name}"), tensors, partial(describe, spec=spec, mtp=True, ple=False), header_only
        )


def shard_paths(stem: Path, table_folder: Path) -> tuple[Path, Path]:
    """Of the weights, and of the n-gram table."""
    return stem.with_name(f"{stem.name}-00001-of-00002.gguf"), table_folder / f"{stem.name}-00002-of-00002.gguf"


def write_split_pack(stem: Path, spec: PackSpec, table_folder: Path) -> None:
    """As the published packs are split: the n-gram table is a shard of its own. A link to it lies beside the first."""
    model, (first, second) = Model(spec), shard_paths(stem, table_folder)
    *tensors, table = *model.vocabulary(), *model.mtp(), *model.trunk()

    def add_keys(out: gguf.GGUFWriter, number: int) -> None:
        if number == 0:
            describe(out, spec, mtp=True, ple=True)
        out.add_uint16("split.no", number)
        out.add_uint16("split.count", 2)
        out.add_int32("split.tensors.count", len(tensors) + 1)

    # The disk takes the table while the other tensors are made.
    write(second, [table], partial(add_keys, number=1), header_only=False)
    if not (link := first.with_name(second.name)).exists():
        link.unlink(missing_ok=True)
        link.symlink_to(second.absolute())
    write(first, tensors, partial(add_keys, number=0), header_only=False)
