"""Defines `Fault`, which is what a line of the log reports, and helpers for its readers."""

from dataclasses import dataclass, field
from typing import TypeVar

from gpustream.faults.catalog import FaultInfo, fault_event
from gpustream.faults.kernel_log.prefix import Prefix
from gpustream.records import Record, Value

ADDRESS = r"[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}(?:\.[0-7])?"
SAME_INCIDENT_SECONDS = 60
"""Lines that are further apart than this are not taken to report one fault."""
_MOST_DEVICES = 4096
_Value = TypeVar("_Value")


@dataclass(slots=True)
class Fault:
    """This is a fault as the log reports it, before it is dated and becomes an event."""

    event: str
    code: str
    tags: dict[str, str]
    """These are the device's tags from the log, without `host` and often without `id`. The entity
    is `node` if the line names no device.
    """
    values: dict[str, Value] = field(default_factory=dict)
    meaning: FaultInfo | None = None
    """This overrides the catalog, where the line says more than its code does."""
    prefix: Prefix = field(default_factory=Prefix)
    is_open: bool = False
    """While this is true, a later line may add to the fault, for example its process or GPU."""
    is_withdrawn: bool = False
    """This is true if a later line has replaced the fault, which then gives no event."""

    @property
    def awaits_device(self) -> bool:
        """This is true if the fault names no device, but a later line may still supply one."""
        return self.is_open and self.tags["entity"] == "node"

    def record(self, time_us: int, host: str, known: dict[str, str] | None = None) -> Record:
        """Return the fault's event. `known` gives the device's tags as its samples have them."""
        logged = self.tags
        identity = {"host": host, "entity": logged["entity"], "id": logged.get("pci", host)}
        tags = known or identity | logged
        if known and "serial" in logged:
            tags = known | {"serial": logged["serial"]} | known
        values = self.values | {"count": int(self.values.get("count", 1)) * self.prefix.repeats}
        return fault_event(time_us, tags, self.event, self.code, values, self.meaning)


def device_tags(vendor: str, address: str | None) -> dict[str, str]:
    """Return the tags of the GPU at an address, or of the node if a line names no device."""
    return {"entity": "gpu", "vendor": vendor, "pci": address} if address else {"entity": "node"}


def remember(memory: dict[str, _Value], address: str, value: _Value) -> None:
    """Store a fact about a device. Forget the oldest fact if a log names too many devices."""
    memory.pop(address, None)
    memory[address] = value
    if len(memory) > _MOST_DEVICES:
        del memory[next(iter(memory))]


def pci(address: str) -> str:
    """Return a PCI address as samples spell it. Xid lines omit the function, 0 for a GPU."""
    domain, _, rest = address.lower().partition(":")
    return f"{int(domain, 16):04x}:{rest}{'' if '.' in rest else '.0'}"
