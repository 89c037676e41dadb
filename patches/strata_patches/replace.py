"""How every patch swaps a function, after checking that it is the one the patch was written for."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class PatchError(RuntimeError):
    """The code under a patch has changed."""


def require(condition: bool, target: str) -> None:
    if not condition:
        raise PatchError(f"{target} is not as Strata expects. Install vLLM 0.36.x with the dependencies that it pins.")


def replace(owner: Any, name: str, *, expects: tuple[str, ...] = ()) -> Callable[[Callable[..., Any]], None]:
    """Decorate a function that stands in for `owner.name`, and gets the stock function as its first argument.

    `expects` names parameters that the stock function must have. Applying a patch twice changes nothing.
    """

    def install(patch: Callable[..., Any]) -> None:
        attribute = inspect.getattr_static(owner, name, None)
        is_wrapped = isinstance(attribute, staticmethod | classmethod)
        stock: Any = getattr(attribute, "__func__", attribute)
        target = f"{owner.__name__}.{name}"
        require(callable(stock) and set(expects) <= set(inspect.signature(stock).parameters), target)
        applied = getattr(stock, "strata_patches", ())
        if patch.__module__ in applied:
            return

        @functools.wraps(stock)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return patch(stock, *args, **kwargs)

        patched.__dict__["strata_patches"] = (*applied, patch.__module__)
        setattr(owner, name, type(attribute)(patched) if is_wrapped else patched)  # type: ignore[misc, call-arg]

    return install


@contextmanager
def swapped(owner: Any, name: str, value: Any) -> Iterator[None]:
    """`owner.name` is `value` for the length of the block."""
    require(hasattr(owner, name), f"{getattr(owner, '__name__', type(owner).__name__)}.{name}")
    is_own, stock = name in vars(owner), vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, stock) if is_own else delattr(owner, name)
