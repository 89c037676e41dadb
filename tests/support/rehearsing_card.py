"""A simulated card whose rehearsal is a real card's: every step, and no Triton launch. Fresh memory is junk there."""

from tests.support.simulated_card import EVERY_SHAPE, QuickSimulatedWorker  # isort: skip

from contextlib import contextmanager

import torch
from triton.runtime.interpreter import InterpretedFunction

from strata_kernels.int8 import product
from strata_patches.replace import swapped
from strata_vllm.engine.warmup import int8_choice, prompts
from strata_vllm.engine.warmup.compilers import Compilers
from tests.support.fault_workers import faults

_rehearsing, _empty = Compilers.rehearsing, torch.empty


@contextmanager
def _without_launches(self):
    with (
        (faults() / "rehearsed").open("a") as names,
        _rehearsing(self),
        swapped(InterpretedFunction, "run", lambda kernel, *args, **kwargs: print(kernel.fn.__name__, file=names)),
    ):
        yield


def _junk(*args, **kwargs):
    tensor = _empty(*args, **kwargs)
    return tensor.fill_(1 << 29) if tensor.dtype in (torch.int32, torch.int64) else tensor


class RehearsingWorker(QuickSimulatedWorker):
    def init_device(self):
        Compilers.rehearsing, torch.empty = _without_launches, _junk
        product.is_possible, int8_choice.is_faster = lambda *args: True, lambda *args: False
        super().init_device()

    def _warm_up_shapes(self, runtime, longest):
        prompts.LOGPROB_COUNTS = (1, 16)
        return EVERY_SHAPE(runtime, 1200)
