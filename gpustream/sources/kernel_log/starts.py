"""Finds out that a GPU or a driver which failed to start has started since.

NVIDIA's driver logs no success, so for a GPU the proof is that the agent's own driver process has
attached it after the failure. A failure that was already over when the agent found it in the old
part of the log is only `info`, so that it pages nobody.
"""

from collections.abc import Callable

from gpustream.faults.catalog import as_info, fault_event, is_mended_by_a_start
from gpustream.records import OF_ONE_DEVICE, SERIES_TAGS, Record

_MOST_HELD = 200
_MOST_AWAITED = 100


class Starts:
    """`attached_us` gives the time when the GPU at an address was last attached, or 0."""

    def __init__(self, host: str, attached_us: Callable[[str], int], awaited: list[Record]) -> None:
        self._host, self._attached_us = host, attached_us
        self._awaited = {event.tags["pci"]: event for event in awaited}
        self.held: list[Record] = []
        """Old failures, for which the rest of the old log may yet show a start."""

    def awaited(self) -> list[Record]:
        """Return the last failure of each GPU that has not started since."""
        return list(self._awaited.values())

    def sift(self, event: Record, is_old: bool) -> list[Record]:
        """Return the events that can go out now that this one has come."""
        name, address = event.tags["event"], event.tags.get("pci")
        if name in ("started", "boot"):
            self.held = [_as_over(one) if _mends(event, one) else one for one in self.held]
            self._awaited = {at: one for at, one in self._awaited.items() if not _mends(event, one)}
            return [*self.release(), event]
        if not _can_be_mended(event):
            return [*self.release(), event]
        if address and event.tags["host"] == self._host:
            if is_old and self._attached_us(address) > event.time_us:
                event = _as_over(event)
            elif address in self._awaited or len(self._awaited) < _MOST_AWAITED:
                self._awaited[address] = event
        self.held.append(event)
        return [] if is_old and len(self.held) < _MOST_HELD else self.release()

    def release(self) -> list[Record]:
        held, self.held = self.held, []
        return held

    def take_started(self) -> list[Record]:
        """Return the event `started` for each awaited GPU that has been attached."""
        events = []
        for address, failure in list(self._awaited.items()):
            if (time_us := self._attached_us(address)) > failure.time_us:
                del self._awaited[address]
                names = OF_ONE_DEVICE.union(SERIES_TAGS)
                tags = {name: text for name, text in failure.tags.items() if name in names}
                events.append(fault_event(time_us, tags, "started", "gpu", {}))
        return events


def _can_be_mended(event: Record) -> bool:
    started = "gpu" if "pci" in event.tags else "driver"
    return is_mended_by_a_start(event.tags["event"], event.tags.get("code", ""), started)


def _mends(start: Record, failure: Record) -> bool:
    is_same_place = start.tags["event"] == "boot" or start.tags.get("pci") == failure.tags.get(
        "pci"
    )
    return is_same_place and start.tags["host"] == failure.tags["host"]


def _as_over(failure: Record) -> Record:
    if failure.tags["severity"] == "info":
        return failure
    return as_info(failure, f"{failure.values['message']}; that is over")
