"""Decides which of a long prompt's products run on int8 tensor cores, by timing both kinds on this card.

Verdicts are kept in Triton's cache, so that later starts time nothing, and a prompt gets the same answer after each.
"""

import ctypes
import hashlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import triton
from triton.runtime.cache import get_cache_manager
from vllm.logger import init_logger
from vllm.model_executor.layers.linear import LinearBase

from strata_kernels import cards
from strata_kernels.experts.compute import ExpertShape
from strata_kernels.int8 import dense, experts, product, sizes, trials
from strata_kernels.matmul.dense import PackedMatrix
from strata_vllm.engine.runtime import OnCard, Runtime
from strata_vllm.experts.store import ExpertStore
from strata_vllm.layers.linear import PackedLinearMethod

logger = init_logger(f"vllm.{__name__}")

VERDICT_FILE = "int8-verdict-1"  # its version changes with the speed of either kind of kernel
VERDICTS = {"int8": True, "16 bits": False}
TIMED_PAIRS, FEWEST_TIMED_PAIRS_EACH = 16384, 32  # enough programs for any card, in a few milliseconds


@dataclass(frozen=True)
class ExpertCase:
    """Its `repr` is all that a verdict depends on, beside the card. `chosen` is where its users look for `size`."""

    shape: ExpertShape
    num_experts: int
    top_k: int
    dtype: torch.dtype
    size: int
    store: ExpertStore = field(repr=False)
    layer: int = field(repr=False)
    chosen: list[set[int]] = field(repr=False)

    def __str__(self) -> str:
        return f"experts of {self.shape.gate.name} and {self.shape.down.name}, from {self.size} pairs each"

    @contextmanager
    def trial(self, device: torch.device) -> Iterator[trials.Trial]:
        """In the middle of its class. One of the layer's own experts stands for them all."""
        sources = self.store.locate(self.layer, np.arange(1), keep=False)[:, 0].tolist()
        copies = (bytearray(ctypes.string_at(*each)) for each in zip(sources, self.shape.matrix_bytes, strict=True))
        held = [torch.frombuffer(each, dtype=torch.uint8).to(device) for each in copies]
        addresses = torch.tensor([[each.data_ptr()] * self.num_experts for each in held], device=device)
        pairs_each = max(FEWEST_TIMED_PAIRS_EACH, 2 * self.size)
        num_busy = min(self.num_experts, max(1, TIMED_PAIRS // pairs_each))
        x = trials.activations(num_busy * pairs_each // self.top_k, self.shape.hidden, self.dtype, device)
        yield trials.of_experts(self.shape, x, self.top_k, addresses, num_busy)


@dataclass(frozen=True)
class DenseCase:
    """As `ExpertCase`."""

    name: str
    dtype: torch.dtype
    size: int
    matrix: PackedMatrix = field(repr=False)
    chosen: list[set[int]] = field(repr=False)

    def __str__(self) -> str:
        return f"{self.name}, from {self.size} tokens"

    @contextmanager
    def trial(self, device: torch.device) -> Iterator[trials.Trial]:
        """At the start of its class, where its large tiles fill the card least."""
        yield trials.of_dense(self.matrix, trials.activations(self.size, self.matrix.num_columns, self.dtype, device))


Case = ExpertCase | DenseCase


def list_cases(runtime: Runtime, card: OnCard) -> list[Case]:
    dtype, store = runtime.stock.config.model_config.dtype, runtime.host.store
    if not product.is_possible(card.driver.device, dtype):
        return []
    trunk = card.experts.cache.layers[: card.experts.cache.num_trunk_layers]
    cases: list[Case] = [
        ExpertCase(shape, store.num_experts, runtime.host.top_k, dtype, size, store, at, [card.experts.int8[shape]])
        for shape, at in {layer.shape: at for at, layer in enumerate(trunk) if experts.covers(layer.shape)}.items()
        for size in sizes.PAIRS_PER_EXPERT
    ]
    alike = defaultdict(list)
    for layer in runtime.stock.runner.get_model().modules():
        if isinstance(layer, LinearBase) and isinstance(method := layer.quant_method, PackedLinearMethod):  # no head
            for matrix in (matrix for _, matrix in method.parts if dense.covers(matrix)):
                alike[f"{matrix.qtype.name} {matrix.num_rows}x{matrix.num_columns}"].append((matrix, method))
    for name, users in alike.items():
        chosen = [method.int8[matrix] for matrix, method in users]
        cases += [DenseCase(name, dtype, size, users[0][0], chosen) for size in sizes.DENSE_TOKENS]
    return cases


def rehearse(cases: list[Case], device: torch.device) -> None:
    """Every size has the same kernels."""
    for case in cases:
        if case.size == (sizes.DENSE_TOKENS if isinstance(case, DenseCase) else sizes.PAIRS_PER_EXPERT)[0]:
            with suppress(torch.OutOfMemoryError), case.trial(device) as trial:
                trial(False)
                trial(True)


def choose(cases: list[Case], device: torch.device) -> None:
    faster = [case for case in cases if is_faster(case, device)]
    for case in faster:
        for chosen in case.chosen:
            chosen.add(case.size)
    if cases:
        logger.info("Long prompts use int8 tensor cores for %d of %d shapes and sizes.", len(faster), len(cases))


def is_faster(case: Case, device: torch.device) -> bool:
    key = VERDICT_FILE, _describe_card(device), torch.__version__, triton.__version__, case
    cache = get_cache_manager(hashlib.sha256(repr(key).encode()).hexdigest())
    with suppress(OSError, ValueError, KeyError):  # a damaged file is timed again
        if path := cache.get_file(VERDICT_FILE):
            return VERDICTS[Path(path).read_text()]
    try:
        with case.trial(device) as trial:
            outcome = trials.compare(trial)
    except torch.OutOfMemoryError:  # a later start may have the room
        return False
    logger.debug("Int8 is %.2f times as fast for %s.", outcome.speedup, case)
    if not outcome.agrees:
        logger.warning("Int8 changes the results of %s by %.2g, so it is not used there.", case, outcome.difference)
    with suppress(OSError):
        cache.put("int8" if outcome.favours_int8 else "16 bits", VERDICT_FILE, binary=False)
    return outcome.favours_int8


def _describe_card(device: torch.device) -> tuple[str, cards.Card]:
    return torch.cuda.get_device_name(device), cards.card_of(device)
