"""What a driver does."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from enum import Enum
from importlib import import_module
from typing import Any, ClassVar, NamedTuple

from gpustream.errors import GpustreamError

DRIVERS = {
    "nvml": "gpustream.drivers.nvml.driver:Nvml",
    "amdsmi": "gpustream.drivers.amdsmi.driver:AmdSmi",
    "dcgm": "gpustream.drivers.dcgm.driver:Dcgm",
    "simulated": "gpustream.drivers.simulated:Simulated",
}

Tags = dict[str, str]
Values = dict[str, int | float | str]


class Status(Enum):
    """Why a field gave no value."""

    UNSUPPORTED = "unsupported"
    DENIED = "denied"
    FAILED = "failed"
    NEEDS_RESET = "needs_reset"  # the driver refuses the call until the GPU has been reset
    WAITING = "waiting"  # it is worked out from two readings


class GpuLost(GpustreamError):
    """The GPU as a whole cannot be read."""


NEEDS_RESET = "the driver refuses to read it until it has been reset"
"""The reason for a GPU that is down although a reset, and not a reboot, would bring it back."""


class Readout(NamedTuple):
    time_ns: int
    values: Values
    statuses: dict[str, Status]
    calls: Sequence[tuple[tuple[str, ...], int]] = ()
    """Each call's fields and nanoseconds."""


class Part(NamedTuple):
    """A sample of a MIG instance, a partition, a link or a process.

    Only the agent knows the GPU's id, and puts it before an `id` or `parent` that is empty or
    begins with a slash. With no tags at all, it is a sample of the GPU itself.
    """

    tags: Tags
    values: Values
    time_us: int = 0
    """If it is not the poll's."""


class Parts(NamedTuple):
    parts: list[Part]
    statuses: dict[str, Status | None]
    """They stand above what `read` says of the GPU. None is for a field that works."""

    def add(self, more: "Parts") -> None:
        self.parts.extend(more.parts)
        self.statuses.update(more.statuses)


def link_tags(number: int) -> Tags:
    return {"entity": "link", "id": f"/{number}", "parent": "", "link_id": str(number)}


class DriverEvent(NamedTuple):
    position: int
    time_us: int
    event: str
    code: str
    """With `event`, a row of the tables in gpustream/health."""
    values: Values
    is_fatal: bool = False
    """The driver says so, whatever the tables do."""


class Driver(ABC):
    """Calls come in order: `open`, `attach`, then `read`, `parts` and `listen`, and `close`.

    Two GPUs may be attached or read at once, from two threads; one GPU never is. The calls for
    events come from threads of their own.
    """

    vendor: ClassVar[str]
    fields: ClassVar[Collection[str]]
    """The catalog fields that some GPU of this vendor can give."""
    means: ClassVar[Collection[str]] = ()
    """Those that are a mean since they were last read, so that a read takes the span away."""
    has_history: ClassVar[bool] = False
    """Its samples are all `parts`, with times of their own, and `read` only judges the GPU."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = options

    def is_stale(self) -> bool:
        """Whether the hardware has changed in a way that only a new process would see."""
        return False

    def other_fields(self) -> dict[str, str]:
        """The field that each name or id from outside the catalog stands for."""
        return {}

    def plan(self, intervals: Mapping[int, Mapping[str, float]]) -> None:  # noqa: B027
        """How often each field of each GPU will be read. From any thread; it must not block."""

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
    def parts(self, position: int, fields: tuple[str, ...]) -> Parts:
        """Called after each `read`, with every field that is wanted. May raise GpuLost."""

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


def pci_address(bus_id: str) -> str:
    """NVIDIA's form as the kernel's."""
    domain, _, rest = bus_id.lower().partition(":")
    return f"{int(domain, 16):04x}:{rest}"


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
