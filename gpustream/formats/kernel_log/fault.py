"""What one line reports."""

from dataclasses import dataclass, field

from gpustream.formats.kernel_log.prefix import Prefix
from gpustream.health.meanings import Meaning, fault_event
from gpustream.records import Record, Value

ADDRESS = r"[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}(?:\.[0-7])?"


@dataclass(slots=True)
class Fault:
    event: str
    code: str
    tags: dict[str, str]
    """What the log says of the device, but for its host and id. The entity may be `node`."""
    values: dict[str, Value] = field(default_factory=dict)
    meaning: Meaning | None = None
    """Where the line says more than its code does."""
    prefix: Prefix = field(default_factory=Prefix)

    def record(self, time_us: int, host: str, known: dict[str, str] | None = None) -> Record:
        """`known` is the device's tags as its samples have them."""
        own = self.tags
        identity = {"host": host, "entity": own["entity"], "id": own.get("pci", host)}
        tags = known or identity | own
        if known and "serial" in own:
            tags = known | {"serial": own["serial"]} | known
        values = self.values | {"count": int(self.values.get("count", 1)) * self.prefix.repeats}
        return fault_event(time_us, tags, self.event, self.code, values, self.meaning)


def pci(address: str) -> str:
    """As samples have it. Xid lines leave out the function, which for a GPU is 0."""
    domain, _, rest = address.lower().partition(":")
    return f"{int(domain, 16):04x}:{rest}{'' if '.' in rest else '.0'}"
