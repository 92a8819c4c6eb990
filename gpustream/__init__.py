"""gpustream turns GPU telemetry into a stream. This module and `gpustream.plugin` are its API."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpustream.errors import (
        DriverUnavailable,
        DuplicateName,
        GpustreamError,
        UnknownName,
        WatchClosed,
    )
    from gpustream.records import Record
    from gpustream.watch.gpus import Gpus, connect
    from gpustream.watch.groups import Group, Groups
    from gpustream.watch.history import Samples
    from gpustream.watch.watch import Watch, WatchStatistics

__version__ = "0.1.0"

__all__ = [
    "DriverUnavailable",
    "DuplicateName",
    "Gpus",
    "GpustreamError",
    "Group",
    "Groups",
    "Record",
    "Samples",
    "UnknownName",
    "Watch",
    "WatchClosed",
    "WatchStatistics",
    "connect",
]

_HOMES = ("errors", "records", "watch.gpus", "watch.groups", "watch.history", "watch.watch")


def __getattr__(name: str) -> object:
    # The names are imported on first use, because
    # the driver process and `gpustream --help` import this package too.
    if name in __all__:
        for home in _HOMES:
            module = import_module(f"{__name__}.{home}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
