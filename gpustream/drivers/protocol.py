"""Defines `Driver`, the interface to one vendor's library, and the types that it returns."""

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
    """A status is the reason why a field gave no value."""

    UNSUPPORTED = "unsupported"
    DENIED = "denied"
    FAILED = "failed"
    NEEDS_RESET = "needs_reset"
    """The driver refuses the call until the GPU has been reset."""
    WAITING = "waiting"
    """The value is not ready yet, for example because it is computed from two readings."""


class GpuLost(GpustreamError):
    """The GPU as a whole cannot be read. The error's text is the reason that users see."""


NEEDS_RESET = "the driver refuses to read it until it has been reset"
"""This is the reason that is given for a GPU which is down, but which a reset would bring back
without a reboot."""


class Readout(NamedTuple):
    """This holds the result of one read of a GPU: a value or a status for each field."""

    time_ns: int
    values: Values
    statuses: dict[str, Status]
    calls: Sequence[tuple[tuple[str, ...], int]] = ()
    """Each entry holds the fields of one library call, and the nanoseconds that the call took."""


class Part(NamedTuple):
    """This is a sample of one part of a GPU: a MIG instance, a partition, a link or a process.

    Only the agent knows the GPU's id. It puts that id in front of any `id` or `parent` tag that is
    empty or begins with a slash. A part with no tags at all is a sample of the GPU itself.
    """

    tags: Tags
    values: Values
    time_us: int = 0
    """This is the sample's own time, or 0 if it has the time of the poll."""


class Parts(NamedTuple):
    """This holds the samples of a GPU's parts from one poll, and the statuses of their fields."""

    parts: list[Part]
    statuses: dict[str, Status | None]
    """These override the statuses that `read` gave for the GPU. None means that the field works."""

    def add(self, more: "Parts") -> None:
        """Add the samples and statuses of `more` to these."""
        self.parts.extend(more.parts)
        self.statuses.update(more.statuses)


def link_tags(number: int) -> Tags:
    """Return the tags of a link. The agent completes `id` and `parent` with the GPU's id."""
    return {"entity": "link", "id": f"/{number}", "parent": "", "link_id": str(number)}


class DriverEvent(NamedTuple):
    """This is a fault that the vendor's library has reported for the GPU at `position`."""

    position: int
    time_us: int
    event: str
    code: str
    """`event` and `code` together select a row of the fault catalog in `gpustream.faults`."""
    values: Values
    is_fatal: bool = False
    """This is true if the library calls the fault fatal, which overrides the fault catalog."""


class Driver(ABC):
    """A driver reads GPUs through one vendor's library. It runs in the child process.

    Calls come in this order: `open`, then `attach` for each GPU, then any number of `read`, `parts`
    and `listen`, and finally `close`. A GPU is named by its position in the list that `entities`
    returns.

    Two threads may attach or read two different GPUs at once, but never the same GPU. `listen`,
    `wait_events` and `forget_events` are called from other threads than those.
    """

    vendor: ClassVar[str]
    fields: ClassVar[Collection[str]]
    """These are the catalog's fields that at least one GPU of this vendor can give."""
    means: ClassVar[Collection[str]] = ()
    """These fields are averages since their last read, so each read starts a new averaging
    period."""
    has_history: ClassVar[bool] = False
    """This is true if the library stores timestamped values itself, as DCGM does. Every sample then
    comes from `parts`, and `read` only decides whether the GPU is up."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = options

    def is_stale(self) -> bool:
        """Return whether the hardware has changed in a way that only a new process would see."""
        return False

    def other_fields(self) -> dict[str, str]:
        """Return the field that each name or id from outside the catalog stands for."""
        return {}

    def plan(self, intervals: Mapping[int, Mapping[str, float]]) -> None:  # noqa: B027
        """Note the seconds between two reads of each field, by GPU and field name.

        This may be called from any thread, and must not block.
        """

    @abstractmethod
    def open(self) -> str:
        """Load the library and return its versions, or raise DriverUnavailable."""

    @abstractmethod
    def entities(self) -> list[Tags]:
        """Return the tags that are known so far of each GPU, with its UUID as `id`.

        This must not query any GPU, because a GPU that hangs would then hide all the others.
        """

    def attach(self, position: int) -> None:  # noqa: B027 - not every driver has to
        """Open one GPU and read its identity.

        If this raises GpuLost, it is called again later, and the GPU is not read until it succeeds.
        """

    @abstractmethod
    def read(self, position: int, fields: tuple[str, ...]) -> Readout:
        """Return a value or a status for each of these fields of one GPU, or raise GpuLost."""

    @abstractmethod
    def parts(self, position: int, fields: tuple[str, ...]) -> Parts:
        """Return samples of the GPU's MIG instances, partitions, links and processes.

        This is called after each `read`, with every field that is watched. It may raise GpuLost.
        """

    @abstractmethod
    def listen(self, position: int) -> Status | None:
        """Subscribe to a GPU's events. Return None if that works, and otherwise the reason."""

    @abstractmethod
    def wait_events(self, seconds: float) -> list[DriverEvent]:
        """Return the next events of any GPU, or an empty list if none comes within `seconds`.

        This raises an exception if the wait itself fails.
        """

    def forget_events(self) -> None:  # noqa: B027 - not every driver has to
        """Drop all subscriptions, because the wait keeps failing. `listen` is then called again."""

    @abstractmethod
    def close(self) -> None:
        """Shut the library down, so that the GPUs are no longer held open."""


def pci_address(bus_id: str) -> str:
    """Convert a PCI bus id from NVIDIA's form to the kernel's, such as `0000:1a:00.0`."""
    domain, _, rest = bus_id.lower().partition(":")
    return f"{int(domain, 16):04x}:{rest}"


def driver_class(name: str) -> type[Driver]:
    """Import the driver of this name, and return its class."""
    module, _, attribute = DRIVERS[name].partition(":")
    found: type[Driver] = getattr(import_module(module), attribute)
    return found


def known_tags(**lookups: Callable[[], str | None]) -> Tags:
    """Call each lookup, and return a tag for each one that gives a value.

    Errors are ignored, because a faulty GPU answers some queries and fails others.
    """
    tags = {}
    for tag, lookup in lookups.items():
        try:
            value = lookup()
        except Exception:
            continue
        if value and value != "N/A":
            tags[tag] = value
    return tags
