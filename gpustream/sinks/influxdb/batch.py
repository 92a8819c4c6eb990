"""Splits one write into requests, and sends them until each record is stored or refused.

Writing a point again is harmless, as InfluxDB stores it once. So where a refusal does not say which
points it means, parts of the request are sent again to find out.
"""

from collections.abc import Awaitable, Callable

import anyio
import anyio.lowlevel

from gpustream.formats import line
from gpustream.records import Record
from gpustream.sinks.base import PartlyRejected, Rejected, Retry, Unavailable
from gpustream.sinks.influxdb.answers import Conflict, WriteRefusal, conflict_in
from gpustream.sinks.influxdb.conflicts import KnownConflicts, has_conflicting_value, hour_of

# This many records take a few milliseconds to encode, after which other tasks get their turn.
_ENCODED_AT_ONCE = 500
_MOST_IN_FLIGHT = 8

Part = list[int]
"""A part holds the positions of the records that go in one request."""

Post = Callable[[bytes], Awaitable[WriteRefusal | None]]
"""This sends line protocol. It returns None on success, or a refusal that is about the records, and
raises for any other failure."""


class BatchWriter:
    """This writes one batch, and tracks which of its records the server refuses."""

    def __init__(self, records: list[Record], conflicts: KnownConflicts, post: Post) -> None:
        self._records, self._conflicts, self._post = records, conflicts, post
        self._points: list[bytes] = []
        self._refused: dict[int, str] = {}
        """This gives the reason for each record that was not stored in full, by its position."""

    async def write(self, request_bytes: int) -> None:
        """Write the batch in requests of up to `request_bytes`. Raise as `Sink.write` does."""
        records = self._records
        for start in range(0, len(records), _ENCODED_AT_ONCE):
            if start:
                await anyio.lowlevel.checkpoint()
            self._points += line.encode_each(records[start : start + _ENCODED_AT_ONCE])
            if self._conflicts:
                self._trim(list(range(start, len(self._points))))
        await self._send_all(self._split(request_bytes))
        if self._refused:
            raise PartlyRejected(next(iter(self._refused.values())), self._refused.keys())

    def _split(self, request_bytes: int) -> list[Part]:
        """Group the points into requests. A record that has no point is noted as refused."""
        parts: list[Part] = []
        room = 0
        for position, point in enumerate(self._points):
            if not point:
                self._refused.setdefault(position, "line protocol can hold none of its values")
                continue
            if len(point) >= room:
                parts.append([])
                room = request_bytes
            parts[-1].append(position)
            room -= len(point) + 1
        return parts

    async def _send_all(self, parts: list[Part]) -> None:
        """Send the requests, and raise the most serious of any errors.

        They go concurrently, since InfluxDB 3 answers all pending writes only once a second.
        """
        if len(parts) == 1:
            await self._send(parts[0])
            return
        errors: list[Retry | Rejected] = []
        waiting = iter(parts)

        async def send_waiting() -> None:
            try:
                while not errors and (part := next(waiting, None)):
                    await self._send(part)
            except (Retry, Rejected) as error:
                errors.append(error)

        async with anyio.create_task_group() as tasks:
            for _ in parts[:_MOST_IN_FLIGHT]:
                tasks.start_soon(send_waiting)
        if errors:
            raise max(errors, key=lambda e: (isinstance(e, Unavailable), isinstance(e, Retry)))

    async def _send(self, part: Part) -> None:
        """Send one request, and then whichever parts of it a refusal calls for."""
        waiting = [part]
        while waiting:
            if not (part := [position for position in waiting.pop() if self._points[position]]):
                continue
            body = b"\n".join([*map(self._points.__getitem__, part), b""])
            if refusal := await self._post(body):
                handle = self._handle_bad_lines if refusal.bad_lines else self._handle_vague_refusal
                waiting += handle(part, refusal)

    def _handle_bad_lines(self, part: Part, refusal: WriteRefusal) -> list[Part]:
        """Note the lines that InfluxDB 3 has refused, and return the parts to send again."""
        if not all(0 < bad.line_number <= len(part) for bad in refusal.bad_lines):
            raise Rejected(refusal.message)
        if len(refusal.bad_lines) == len(part) and refusal.hit_column_limit:
            # A full table may be the set-up's fault. The pipeline finds out with other records.
            raise Retry(refusal.message)
        message = refusal.message
        reasons = {part[bad.line_number - 1]: bad for bad in refusal.bad_lines}
        for position, bad in reasons.items():
            self._refused[position] = message
            if conflict := conflict_in(bad.error_message):
                self._conflicts.learn(self._measurement(position), None, conflict, message)
        return [self._trim(list(reasons))]

    def _handle_vague_refusal(self, part: Part, refusal: WriteRefusal) -> list[Part]:
        """Work out which points a refusal means, when it gives at most a count of them.

        Return the parts to send again, which may serve only to narrow that down.
        """
        records, dropped = self._records, refusal.dropped
        conflict = conflict_in(refusal.text)
        if conflict and (again := self._handle_conflict(part, refusal, conflict)):
            return again
        if 0 < refusal.too_old <= len(part):
            refused = sorted(part, key=lambda position: records[position].time_us)[:dropped]
        elif dropped == len(part):
            refused = part
        elif dropped and len(part) > 1:
            # Such limits as that on the number of series refuse a series' points together.
            return _halves(part, lambda position: records[position].series)
        else:
            raise Rejected(refusal.message)
        self._refused |= dict.fromkeys(refused, refusal.message)
        return []

    def _handle_conflict(self, part: Part, refusal: WriteRefusal, conflict: Conflict) -> list[Part]:
        """Drop the conflicting field, and return the parts to send again.

        The list is empty if dropping the field cannot help.
        """
        measurement, records = (conflict.measurement or "").encode(), self._records
        suspects = [
            position
            for position in part
            if self._measurement(position) == measurement
            and has_conflicting_value(records[position], conflict)
        ]
        hours = {hour_of(records[position]) for position in suspects}
        if len(hours) > 1 and refusal.dropped != len(suspects):  # Only some shards may object.
            return _halves(part, lambda position: hour_of(records[position]))
        for hour in hours:
            self._conflicts.learn(measurement, hour, conflict, refusal.message)
        return [part] if self._trim(suspects) else []

    def _trim(self, part: Part) -> Part:
        """Leave out the fields with known conflicts. Return the positions whose points changed."""
        changed = []
        for position in part:
            record = self._records[position]
            if trimmed := self._conflicts.trim(record, self._measurement(position)):
                values, reason = trimmed
                point = line.encode(record.with_values(values))
                if point != self._points[position]:
                    changed.append(position)
                self._points[position] = point
                rest = "; its other values were written" if point else ""
                self._refused[position] = reason + rest
        return changed

    def _measurement(self, position: int) -> bytes:
        """Return the measurement's name, from the start of the point at this position."""
        point = self._points[position]
        return point[: point.find(b",")]


def _halves(part: Part, key: Callable[[int], object]) -> list[Part]:
    """Split the part in two, keeping the positions with one key together if there are several."""
    keys = list(dict.fromkeys(map(key, part)))
    if len(keys) == 1:
        return [part[len(part) // 2 :], part[: len(part) // 2]]
    first = set(keys[: len(keys) // 2])
    return [[at for at in part if key(at) not in first], [at for at in part if key(at) in first]]
