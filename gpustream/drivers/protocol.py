"""What a driver does."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from enum import Enum
from importlib import import_module
from typing import Any, ClassVar, NamedTuple

from gpustream.errors import GpustreamError

DRIVERS = {
    "nvml": "gpustream.drivers.nvml:Nvml",
    "amdsmi": "gpustream.drivers.amdsmi:AmdSmi",
    "simulated": "gpustream.drivers.simulated:Simulated",
}

Tags = dict[str, str]
Values = dict[str, int | float | str]


class Status(Enum):
    """Why a field gave no value."""

    UNSUPPORTED = "unsupported"
    DENIED = "denied"
    FAILED = "failed"
    WAITING = "waiting"  # it is worked out from two readings


class GpuLost(GpustreamError):
    """The GPU as a whole cannot be read."""


class Readout(NamedTuple):
    time_ns: int
    values: Values
    statuses: dict[str, Status]
    calls: Sequence[tuple[tuple[str, ...], int]] = ()
    """Each call's fields and nanoseconds."""


class DriverEvent(NamedTuple):
    position: int
    time_us: int
    event: str
    code: str
    """With `event`, a row of the tables in gpustream/health."""
    values: Values


class Driver(ABC):
    """Calls come in order: `open`, `attach`, then `read` and `listen`, `wait_events`, `close`.

    Two GPUs may be attached or read at once, from two threads; one GPU never is. The calls for
    events come from threads of their own.
    """

    vendor: ClassVar[str]
    fields: ClassVar[Collection[str]]
    """The catalog fields that some GPU of this vendor can give."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = options

    @abstractmethod
    def open(self) -> str:
        """Load the library and return its versions, or raise DriverUnavailable."""

    @abstractmethod
    def entities(self) -> list[Tags]:
        """The tags known so far of each GPU, `id` being its UUID. It asks no GPU anything."""

    def attach(self, position: int) -> None:  # noqa: B027 - not every driver has to
        """Ask a GPU who it is. After GpuLost it is called again, and the GPU is not read."""

    @abstractmethod
    def read(self, position: int, fields: tuple[str, ...]) -> Readout:
        """A value or a status for each field of one of the entities. May raise GpuLost."""

    @abstractmethod
    def listen(self, position: int) -> Status | None:
        """Have a GPU's events reported from now on, or say why they cannot be."""

    @abstractmethod
    def wait_events(self, seconds: float) -> list[DriverEvent]:
        """The next events of any GPU; none after that long. Raises if the wait fails."""

    def forget_events(self) -> None:  # noqa: B027 - not every driver has to
        """The wait keeps failing. Each GPU is about to be listened to afresh."""

    @abstractmethod
    def close(self) -> None:
        """Let go of the GPUs."""


def driver_class(name: str) -> type[Driver]:
    module, _, attribute = DRIVERS[name].partition(":")
    found: type[Driver] = getattr(import_module(module), attribute)
    return found


def present(**lookups: Callable[[], str | None]) -> Tags:
    """The tags whose lookups work. A GPU in trouble answers some questions and not others."""
    tags = {}
    for tag, lookup in lookups.items():
        try:
            value = lookup()
        except Exception:
            continue
        if value and value != "N/A":
            tags[tag] = value
    return tags
