"""Reads RDMA ports, PCIe error counters and the host's memory errors from sysfs. It all blocks."""

import contextlib
import errno
import os
import re
from pathlib import Path
from typing import NamedTuple

from gpustream.hostlist import natural_key
from gpustream.records import Value

_ACTIVE = 4
_ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_NUMBER = re.compile(rb"\s*([0-9]{1,20}(?:\.[0-9]{1,6})?)")
_AER_TOTAL = re.compile(rb"^TOTAL_ERR_\w+ ([0-9]{1,19})", re.MULTILINE)
_TRAFFIC = {"port_tx_bytes": "port_xmit_data", "port_rx_bytes": "port_rcv_data"}
_BYTES_IN_A_WORD = 4
# Each of these counters has this many bits, and stays at its maximum once it gets there.
_ERROR_COUNTERS = {
    "port_link_downs": ("link_downed", 8),
    "port_recoveries": ("link_error_recovery", 8),
    "port_symbol_errors": ("symbol_error", 16),
    "port_rx_errors": ("port_rcv_errors", 16),
    "port_tx_discards": ("port_xmit_discards", 16),
    "port_integrity_errors": ("local_link_integrity_errors", 4),
    "port_buffer_overruns": ("excessive_buffer_overrun_errors", 4),
}
_REFUSALS = (errno.EINVAL, errno.EOPNOTSUPP, errno.EPERM, errno.EACCES)


class Port(NamedTuple):
    """This is one port of an RDMA device."""

    name: str
    """This is the device's name and the port's number, such as `mlx5_1/1`."""
    folder: str
    link_layer: str
    pci_path: tuple[str, ...]
    """These are the PCI addresses from the root port down to the device, if they are known."""


class Sysfs:
    """This reads one tree, and remembers which of its files must be left alone."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._refused: set[str] = set()
        """On functions that belong to the firmware, each read of a counter fails and writes a line
        to the kernel's log. So a counter that has been refused is never read again."""
        self._saturated: set[str] = set()
        """These error counters were at their maximum when they were last read."""
        self._devices: dict[str, list[Port]] = {}

    def ports(self) -> list[Port]:
        """Return the ports that are there now, except those of virtual functions."""
        folder = self._root / "class/infiniband"
        self._devices = {
            name: self._devices.get(name) or _ports_of(folder / name) for name in _listing(folder)
        }
        return [port for ports in self._devices.values() for port in ports]

    def read_port(self, port: Port) -> dict[str, Value] | None:
        """Return a port's values, or None if its state cannot be read."""
        if (state := _number(_read(f"{port.folder}/state"))) is None:
            return None
        values: dict[str, Value] = {"port_active": int(state == _ACTIVE), "port_state": int(state)}
        if (physical := _number(_read(f"{port.folder}/phys_state"))) is not None:
            values["port_physical_state"] = int(physical)
        # A port that is down shows a default rate, such as 10 Gb/s.
        if state == _ACTIVE and (rate := _number(_read(f"{port.folder}/rate"))):
            values["port_rate_gbps"] = float(rate)
        for field, name in _TRAFFIC.items():
            if (words := self._counter(f"{port.folder}/counters/{name}")) is not None:
                values[field] = words * _BYTES_IN_A_WORD % 2**63
        for field, (name, bits) in _ERROR_COUNTERS.items():
            count = self._error_count(f"{port.folder}/counters/{name}", maximum=2**bits - 1)
            if count is not None:
                values[field] = count
        return values

    def pci_path(self, address: str) -> tuple[str, ...]:
        """Return the PCI addresses from the root port down to this device, or else nothing."""
        return _pci_path(self._root / "bus/pci/devices" / address)

    def read_aer(self, address: str) -> dict[str, Value]:
        """Return a device's PCIe errors. They are often counted only at a port above it."""
        device = (self._root / "bus/pci/devices" / address).resolve()
        folders = [each for each in (device, *device.parents) if _ADDRESS.fullmatch(each.name)]
        values: dict[str, Value] = {}
        for kind in ("correctable", "nonfatal", "fatal"):
            totals = (_AER_TOTAL.search(_read(f"{each}/aer_dev_{kind}")) for each in folders)
            if counts := [int(total[1]) for total in totals if total]:
                values[f"aer_{kind}_errors"] = sum(counts)
        return values

    def read_host_memory(self) -> dict[str, Value]:
        """Return the errors that the host's memory controllers have counted."""
        folder = self._root / "devices/system/edac/mc"
        controllers = [name for name in _listing(folder) if re.fullmatch(r"mc[0-9]+", name)]
        values: dict[str, Value] = {}
        for kind, file in (("correctable", "ce_count"), ("uncorrectable", "ue_count")):
            counts = [_number(_read(f"{folder}/{name}/{file}")) for name in controllers]
            if counts and None not in counts:
                values[f"host_memory_{kind}_errors"] = int(sum(filter(None, counts)))
        return values

    def _error_count(self, path: str, maximum: int) -> int | None:
        """Return a counter's value, or None if it cannot be read or is known to be saturated.

        A burst of errors can saturate a counter between two polls, so the first reading of its
        maximum must count.
        """
        if (count := self._counter(path)) is None:
            return None
        if count != maximum:
            self._saturated.discard(path)
        elif path in self._saturated:
            return None
        else:
            self._saturated.add(path)
        return count

    def _counter(self, path: str) -> int | None:
        if path in self._refused:
            return None
        try:
            data = _read_or_raise(path)
        except OSError as error:
            if error.errno in _REFUSALS:
                self._refused.add(path)
            return None
        if data.startswith(b"N/A"):
            self._refused.add(path)
        return count if isinstance(count := _number(data), int) and count < 2**64 else None


def _ports_of(device: Path) -> list[Port]:
    # A virtual function stays down until it is given to a guest, and comes and goes with that.
    if os.path.lexists(device / "device/physfn"):
        return []
    folders = (device / "ports" / number for number in _listing(device / "ports"))
    return [
        Port(
            f"{device.name}/{folder.name}",
            str(folder),
            _read(f"{folder}/link_layer").decode(errors="replace").strip()[:40],
            _pci_path(device / "device"),
        )
        for folder in folders
    ]


def _pci_path(link: Path) -> tuple[str, ...]:
    return tuple(filter(_ADDRESS.fullmatch, link.resolve().parts)) if link.exists() else ()


def _listing(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder), key=natural_key)  # noqa: PTH208
    except OSError:
        return []


def _read(path: str) -> bytes:
    with contextlib.suppress(OSError):
        return _read_or_raise(path)
    return b""


def _read_or_raise(path: str) -> bytes:
    """Read a file with the fewest system calls, since there are hundreds at each poll."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        return os.read(descriptor, 4096)
    finally:
        os.close(descriptor)


def _number(data: bytes) -> int | float | None:
    """Return the number with which a file begins, as in `4: ACTIVE` or `2.5 Gb/sec`."""
    if not (found := _NUMBER.match(data)):
        return None
    return float(found[1]) if b"." in found[1] else int(found[1])
