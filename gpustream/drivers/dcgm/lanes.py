"""One watch in the host engine: some entities, some fields, one interval, and a cursor."""

import contextlib
import time
from typing import Any, NamedTuple

from gpustream.drivers.dcgm.bindings import Connection, Entity, Refused, Value
from gpustream.drivers.protocol import Status

MOST_FIELDS = 127


class Spec(NamedTuple):
    entities: tuple[Entity, ...]
    fields: tuple[int, ...]
    interval: float


class Lane:
    def __init__(self, connection: Connection, spec: Spec) -> None:
        self.spec = spec
        self.refusals: dict[int, Status] = {}
        """Of the fields that the engine will not watch."""
        self._connection = connection
        self._undo = contextlib.ExitStack()
        self._group: Any = None
        self._fields: Any = None
        self._cursor = 0

    def open(self, since_us: int) -> None:
        connection, spec, self._cursor = self._connection, self.spec, since_us
        try:
            self._group = connection.group(spec.entities, self._undo)
            # One field that is refused undoes the whole watch, and the engine does not say which.
            if self._try(spec.fields, self._undo):
                for field in spec.fields:
                    with contextlib.ExitStack() as trial:
                        if status := self._try((field,), trial):
                            self.refusals[field] = status
                if (rest := self._watched()) and (status := self._try(rest, self._undo)):
                    raise Refused(status)
        except Refused as refusal:
            self.refusals = dict.fromkeys(spec.fields, refusal.status) | self.refusals
        if not self._watched():
            self.close()

    @property
    def is_failing(self) -> bool:
        """Whether another try may go better, as when another profiler has let go."""
        return Status.FAILED in self.refusals.values()

    def fetch(self, overlap_us: int = 0) -> list[Value]:
        """What is new, and perhaps some that is not."""
        if not (fields := self._watched()):
            return []
        try:
            values, now_us = self._connection.since(self._group, self._fields, self._cursor)
            self._cursor = now_us - overlap_us
        except Refused:
            # One field's error fails that whole call. This one gives a status for each.
            self._cursor = time.time_ns() // 1000 - overlap_us
            values = []
            for entity in self.spec.entities:
                try:
                    values += self._connection.latest(entity, fields)
                except Refused as refusal:
                    values += [
                        Value(entity, field, self._cursor, refusal.status) for field in fields
                    ]
        return values

    def renew(self) -> None:
        with contextlib.suppress(Refused):
            if self._watched():
                self._connection.renew(self._group, self._fields, self.spec.interval)

    def close(self) -> None:
        self._undo.close()

    def _watched(self) -> tuple[int, ...]:
        return tuple(field for field in self.spec.fields if field not in self.refusals)

    def _try(self, fields: tuple[int, ...], undo: contextlib.ExitStack) -> Status | None:
        with contextlib.ExitStack() as own:
            try:
                self._fields = self._connection.watch(self._group, fields, self.spec.interval, own)
            except Refused as refusal:
                return refusal.status
            undo.push(own.pop_all())
        return None
