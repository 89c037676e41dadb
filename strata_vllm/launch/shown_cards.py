"""The cards that an engine is shown. It inherits them from this process, which may be a user's own program."""

import os

from strata_patches import first_device

_replaced: dict[str, tuple[str, str | None]] = {}  # by variable: our value, and the one before it


def show_only(devices: str) -> None:
    for name, value in {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": devices}.items():
        _replaced[name], os.environ[name] = (value, os.environ.get(name)), value
    first_device.forget()


def restore() -> None:
    """Call once the engine has a process of its own, or will never have one. What the program has set since stands."""
    while _replaced:
        name, (ours, before) = _replaced.popitem()
        if os.environ.get(name) == ours:
            del os.environ[name]
            os.environ.update({} if before is None else {name: before})
        first_device.forget()
