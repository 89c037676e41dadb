"""A rehearsal needs only one layer of each kind, which makes it several times shorter."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from strata_patches.replace import swapped


@contextmanager
def skipping_repeats(layers: list[nn.Module], describe: Callable[[nn.Module], Hashable]) -> Iterator[None]:
    """A layer whose every part is like one in an earlier layer returns the last layer's output, and computes nothing.

    `describe` gives what a part's kernels depend on, besides its place and class.
    """
    seen: set[Hashable] = set()
    last_output: list[Any] = []
    with ExitStack() as stack:
        for layer in layers:
            parts: set[Hashable] = {(name, type(part), describe(part)) for name, part in layer.named_modules()}
            if parts <= seen and layer is not layers[-1]:  # the last one ends what the others left running
                stack.enter_context(swapped(layer, "forward", lambda *args, **kwargs: last_output[0]))
            else:
                stack.enter_context(layer.register_forward_hook(lambda _, __, output: _keep(last_output, output)))
            seen |= parts
        yield


def _keep(last_output: list[Any], output: Any) -> None:
    last_output[:] = [output]
