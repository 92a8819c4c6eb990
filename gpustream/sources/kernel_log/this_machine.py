"""Tells the parser about the agent's own machine: its names, its GPUs and its PCI bridges."""

import ipaddress

from gpustream import node
from gpustream.faults.kernel_log.pcie import Machine
from gpustream.sources.base import SourceContext, services_of


class ThisMachine(Machine):
    """This describes the machine that the agent runs on, from its GPU sources and from sysfs."""

    is_known = True

    def __init__(self, context: SourceContext) -> None:
        self._engines = services_of(context).engines
        self._names = (context.host, node.short_name(), "localhost")

    def has_name(self, host: str | None) -> bool:
        """Return whether a line with this host name, or with none, is about this machine."""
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


def _is_same_host(first: str, second: str) -> bool:
    """Return whether two names are one host. Syslog and Kubernetes differ in case and in domain."""
    shorter, longer = sorted((name.lower().removesuffix(".") for name in (first, second)), key=len)
    return shorter == longer or (longer.startswith(f"{shorter}.") and not _is_an_address(longer))


def _is_an_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
