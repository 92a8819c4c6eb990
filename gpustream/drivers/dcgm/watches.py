"""Opens watches in the host engine, and fetches the values that they store."""

import contextlib
import time
from typing import Any, NamedTuple

from gpustream.drivers.dcgm.bindings import DcgmConnection, DcgmRefused, DcgmValue, EntityId
from gpustream.drivers.protocol import Status

MOST_FIELDS = 127


class DcgmWatchSpec(NamedTuple):
    """This says which fields of which entities a watch reads, and the seconds between reads."""

    entities: tuple[EntityId, ...]
    fields: tuple[int, ...]
    interval: float


class DcgmWatch:
    """This is one watch in the host engine, with the time up to which it has been fetched."""

    def __init__(self, connection: DcgmConnection, spec: DcgmWatchSpec) -> None:
        self.spec = spec
        self.refusals: dict[int, Status] = {}
        """This holds the reason for each field that the host engine refuses to watch."""
        self._connection = connection
        self._undo = contextlib.ExitStack()
        self._group: Any = None
        self._fields: Any = None
        self._cursor = 0

    def open(self, since_us: int) -> None:
        """Start the watch, without any fields that the host engine refuses.

        The first fetch returns the values that have been stored since `since_us`.
        """
        connection, spec = self._connection, self.spec
        self._cursor = since_us
        try:
            self._group = connection.group(spec.entities, self._undo)
            # One refused field fails the whole watch, and the host engine does not say which it
            # was. So each field is then tried alone.
            if self._try(spec.fields, self._undo):
                for field in spec.fields:
                    with contextlib.ExitStack() as trial:
                        if status := self._try((field,), trial):
                            self.refusals[field] = status
                if (rest := self._watched()) and (status := self._try(rest, self._undo)):
                    raise DcgmRefused(status)
        except DcgmRefused as refusal:
            self.refusals = dict.fromkeys(spec.fields, refusal.status) | self.refusals
        if not self._watched():
            self.close()

    @property
    def is_failing(self) -> bool:
        """This is true if a retry may succeed, as when another profiler has since exited."""
        return Status.FAILED in self.refusals.values()

    def fetch(self, overlap_us: int = 0) -> list[DcgmValue]:
        """Return the values stored since the last fetch, perhaps with some that it also returned.

        The next fetch starts `overlap_us` before the end of this one.
        """
        if not (fields := self._watched()):
            return []
        try:
            values, now_us = self._connection.since(self._group, self._fields, self._cursor)
            self._cursor = now_us - overlap_us
        except DcgmRefused:
            # An error in one field fails that whole call. `latest` gives each field its own status.
            self._cursor = time.time_ns() // 1000 - overlap_us
            values = []
            for entity in self.spec.entities:
                try:
                    values += self._connection.latest(entity, fields)
                except DcgmRefused as refusal:
                    values += [
                        DcgmValue(entity, field, self._cursor, refusal.status) for field in fields
                    ]
        return values

    def renew(self) -> None:
        """Ask for the watch again, in case the host engine has ended it."""
        with contextlib.suppress(DcgmRefused):
            if self._watched():
                self._connection.renew(self._group, self._fields, self.spec.interval)

    def close(self) -> None:
        """End the watch, and destroy its groups."""
        self._undo.close()

    def _watched(self) -> tuple[int, ...]:
        """Return the fields that the host engine has not refused."""
        return tuple(field for field in self.spec.fields if field not in self.refusals)

    def _try(self, fields: tuple[int, ...], undo: contextlib.ExitStack) -> Status | None:
        """Watch these fields until `undo` is closed. Return the reason if that is refused."""
        with contextlib.ExitStack() as cleanup:
            try:
                self._fields = self._connection.watch(
                    self._group, fields, self.spec.interval, cleanup
                )
            except DcgmRefused as refusal:
                return refusal.status
            undo.push(cleanup.pop_all())
        return None
