"""Detects that a GPU or a driver which failed to start has started since.

NVIDIA's driver logs no success, so for a GPU the proof is that the agent's own driver process has
attached it after the failure. A failure in the old part of the log may be over by the time the
agent reads it. Such a failure is lowered to `info`, so that it pages nobody.
"""

from collections.abc import Callable

from gpustream.events import BOOT, STARTED
from gpustream.faults.catalog import as_info, fault_event, is_resolved_by_start
from gpustream.records import OF_ONE_DEVICE, SERIES_TAGS, Record

_MOST_HELD = 200
_MOST_AWAITED = 100


class StartTracker:
    """This holds failures to start until it is known whether they are over.

    `attached_us` returns the time when the GPU at an address was last attached, or 0. `awaited` is
    what the method of that name returned in the last run.
    """

    def __init__(self, host: str, attached_us: Callable[[str], int], awaited: list[Record]) -> None:
        self._host, self._attached_us = host, attached_us
        self._awaited = {event.tags["pci"]: event for event in awaited}
        self.held: list[Record] = []
        """These are old failures, held because the rest of the backlog may still show a start."""

    def awaited(self) -> list[Record]:
        """Return the last failure of each GPU that has not started since."""
        return list(self._awaited.values())

    def add(self, event: Record, is_old: bool) -> list[Record]:
        """Take the next event, and return those to send now. `is_old` marks one from before this
        run.
        """
        name, address = event.tags["event"], event.tags.get("pci")
        if name in (STARTED, BOOT):
            self.held = [_as_over(held) if _resolves(event, held) else held for held in self.held]
            self._awaited = {
                pci: failure
                for pci, failure in self._awaited.items()
                if not _resolves(event, failure)
            }
            return [*self.release(), event]
        if not _can_be_resolved(event):
            return [*self.release(), event]
        if address and event.tags["host"] == self._host:
            if is_old and self._attached_us(address) > event.time_us:
                event = _as_over(event)
            elif address in self._awaited or len(self._awaited) < _MOST_AWAITED:
                self._awaited[address] = event
        self.held.append(event)
        return [] if is_old and len(self.held) < _MOST_HELD else self.release()

    def release(self) -> list[Record]:
        """Return the held failures, and stop holding them."""
        held, self.held = self.held, []
        return held

    def take_started(self) -> list[Record]:
        """Return a `started` event for each awaited GPU that was attached after its failure."""
        events = []
        for address, failure in list(self._awaited.items()):
            if (time_us := self._attached_us(address)) > failure.time_us:
                del self._awaited[address]
                names = OF_ONE_DEVICE.union(SERIES_TAGS)
                tags = {name: text for name, text in failure.tags.items() if name in names}
                events.append(fault_event(time_us, tags, STARTED, "gpu", {}))
        return events


def _can_be_resolved(event: Record) -> bool:
    """Return whether an event is a failure that a later start would resolve."""
    started = "gpu" if "pci" in event.tags else "driver"
    return is_resolved_by_start(event.tags["event"], event.tags.get("code", ""), started)


def _resolves(start: Record, failure: Record) -> bool:
    """Return whether a `started` or `boot` event resolves this failure."""
    if start.tags["host"] != failure.tags["host"]:
        return False
    return start.tags["event"] == BOOT or start.tags.get("pci") == failure.tags.get("pci")


def _as_over(failure: Record) -> Record:
    """Return a failure lowered to `info`, because it has been resolved already."""
    if failure.tags["severity"] == "info":
        return failure
    return as_info(failure, f"{failure.values['message']}; that is over")
