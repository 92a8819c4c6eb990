"""What the agent knows of its own machine: its names, its GPUs and its PCI bridges."""

import ipaddress

from gpustream import node
from gpustream.faults.kernel_log.pcie import Machine
from gpustream.sources.base import SourceContext, services_of


class ThisMachine(Machine):
    is_known = True

    def __init__(self, context: SourceContext) -> None:
        self._engines = services_of(context).engines
        self._names = (context.host, node.short_name(), "localhost")

    def is_called(self, host: str | None) -> bool:
        """Whether a line with this host name, or with none, is about this machine."""
        return not host or any(_is_same_host(host, name) for name in self._names)

    def gpus(self) -> dict[str, str]:
        gpus = self._engines.gpus()
        return {gpu["pci"]: gpu["vendor"] for gpu in gpus if "pci" in gpu and "vendor" in gpu}

    def buses_below(self, port: str) -> tuple[int, int] | None:
        folder = node.sysfs() / "bus/pci/devices" / port
        try:
            first = int((folder / "secondary_bus_number").read_text())
            return first, int((folder / "subordinate_bus_number").read_text())
        except (OSError, ValueError):
            return None


def _is_same_host(one: str, other: str) -> bool:
    """Syslog and Kubernetes differ in case, and in whether a name has its domain."""
    shorter, longer = sorted((name.lower().removesuffix(".") for name in (one, other)), key=len)
    return shorter == longer or (longer.startswith(f"{shorter}.") and not _is_an_address(longer))


def _is_an_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
