"""What one line reports."""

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
    event: str
    code: str
    tags: dict[str, str]
    """What the log says of the device, but for its host and id. The entity may be `node`."""
    values: dict[str, Value] = field(default_factory=dict)
    meaning: FaultInfo | None = None
    """Where the line says more than its code does."""
    prefix: Prefix = field(default_factory=Prefix)
    is_open: bool = False
    """Whether a later line may still add to it, for example the name of its process or GPU."""
    is_withdrawn: bool = False
    """A later line has reported the same fault better, so this one gives no event."""

    @property
    def awaits_device(self) -> bool:
        return self.is_open and self.tags["entity"] == "node"

    def record(self, time_us: int, host: str, known: dict[str, str] | None = None) -> Record:
        """`known` is the device's tags as its samples have them."""
        own = self.tags
        identity = {"host": host, "entity": own["entity"], "id": own.get("pci", host)}
        tags = known or identity | own
        if known and "serial" in own:
            tags = known | {"serial": own["serial"]} | known
        values = self.values | {"count": int(self.values.get("count", 1)) * self.prefix.repeats}
        return fault_event(time_us, tags, self.event, self.code, values, self.meaning)


def device_tags(vendor: str, address: str | None) -> dict[str, str]:
    """Return the tags of the GPU at an address, or of the node if a line names no device."""
    return {"entity": "gpu", "vendor": vendor, "pci": address} if address else {"entity": "node"}


def remember(memory: dict[str, _Value], address: str, value: _Value) -> None:
    """Store a fact about a device, and forget the oldest if a log names absurdly many."""
    memory.pop(address, None)
    memory[address] = value
    if len(memory) > _MOST_DEVICES:
        del memory[next(iter(memory))]


def pci(address: str) -> str:
    """As samples have it. Xid lines leave out the function, which for a GPU is 0."""
    domain, _, rest = address.lower().partition(":")
    return f"{int(domain, 16):04x}:{rest}{'' if '.' in rest else '.0'}"
