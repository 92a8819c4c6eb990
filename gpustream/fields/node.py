"""Lists the fields that the `rdma` source reads from sysfs, since no GPU driver has them."""

from gpustream.fields.field import Field, Nature
from gpustream.records import Value


def _field(name: str, about: str, nature: Nature = "counter", kind: type[Value] = int) -> Field:
    return Field(name, kind, nature, "all", about)


_PORT_FIELDS = (
    _field("port_active", "1 if the port is ACTIVE, and 0 if it is not or has vanished", "flag"),
    _field("port_state", "1 DOWN, 2 INIT, 3 ARMED, 4 ACTIVE, or 0 if it has vanished", "fact"),
    _field("port_physical_state", "2 Polling, 3 Disabled, 5 LinkUp, 6 LinkErrorRecovery", "fact"),
    _field("port_rate_gbps", "The link's rate, in Gb/s, while it is active", "gauge", float),
    _field("port_tx_bytes", "Data sent"),
    _field("port_rx_bytes", "Data received"),
    _field("port_link_downs", "Times that the link went down"),
    _field("port_recoveries", "Times that the link recovered from errors without going down"),
    _field("port_symbol_errors", "Errors on the link's physical lanes"),
    _field("port_rx_errors", "Packets received with errors"),
    _field("port_tx_discards", "Packets not sent, because the port was down or congested"),
    _field("port_integrity_errors", "Times that physical errors passed the port's own limit"),
    _field("port_buffer_overruns", "Times that the receive buffer kept overrunning"),
)
_PCIE_FIELDS = tuple(
    _field(f"aer_{kind}_errors", f"{words} PCIe errors of the GPU and of the ports above it")
    for kind, words in (
        ("correctable", "Corrected"),
        ("nonfatal", "Uncorrectable but not fatal"),
        ("fatal", "Fatal"),
    )
)
_HOST_FIELDS = (
    _field("host_memory_correctable_errors", "Corrected errors in the host's memory"),
    _field("host_memory_uncorrectable_errors", "Uncorrectable errors in the host's memory"),
)

BY_ENTITY = {"port": _PORT_FIELDS, "pcie": _PCIE_FIELDS, "node": _HOST_FIELDS}
NODE_FIELDS = {field.name: field for fields in BY_ENTITY.values() for field in fields}
