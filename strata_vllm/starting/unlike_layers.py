"""Steps that only set kernels up need one layer of each kind, which makes them several times shorter."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from strata_patches.replace import swapped

Repeats = dict[nn.Module, bool]  # for each layer, whether its every part is like one in an earlier layer


def find_repeats(layers: list[nn.Module], describe: Callable[[nn.Module], Hashable]) -> Repeats:
    """`describe` gives what a part's kernels depend on, besides its place and class."""
    seen: set[Hashable] = set()
    repeats = {}
    for layer in layers:
        parts: set[Hashable] = {(name, type(part), describe(part)) for name, part in layer.named_modules()}
        repeats[layer] = parts <= seen and layer is not layers[-1]  # the last one ends what the others left running
        seen |= parts
    return repeats


@contextmanager
def skipping(repeats: Repeats) -> Iterator[None]:
    """A layer that repeats others computes nothing, and returns the last layer's output."""
    last_output: list[Any] = []

    def keep(layer: nn.Module, inputs: Any, output: Any) -> None:
        last_output[:] = [output]

    with ExitStack() as stack:
        for layer, is_repeat in repeats.items():
            if is_repeat:
                stack.enter_context(swapped(layer, "forward", lambda *args, **kwargs: last_output[0]))
            else:
                stack.enter_context(layer.register_forward_hook(keep))
        yield
