"""Remembers the fields that the server holds with a different type than gpustream writes.

InfluxDB refuses a whole point for one such field. So the sink learns of the field from the refusal,
and writes the point again without it. The record still counts as rejected, since a value is lost.
"""

import time
from collections.abc import Collection
from typing import NamedTuple, get_args

import msgspec

from gpustream.fields.lookup import value_type
from gpustream.records import VALUE_TYPES, Entity, Record, Value
from gpustream.sinks.influxdb.answers import TYPES, Conflict

# After this long the field is tried again, in case the database has been put right.
_REMEMBERED_SECONDS = 300.0
_MOST_REMEMBERED = 10_000
_HOUR_US = 3_600_000_000

_SAMPLE_MEASUREMENTS = {"gpu", *(f"gpu_{entity}" for entity in get_args(Entity))}
_KIND_OF_MEASUREMENT = {"gpu_event": "event", "gpu_alert": "alert", "gpu_job": "job"}


def hour_of(record: Record) -> int:
    """Return the hour in which a record falls, which decides its shard.

    InfluxDB 1.x and 2.x fix a field's type separately in each shard, and a shard covers whole
    hours.
    """
    return record.time_us // _HOUR_US


def has_conflicting_value(record: Record, conflict: Conflict) -> bool:
    """Return whether the record has the conflict's field, with the type that was refused."""
    return type(record.values.get(conflict.field)) is conflict.sent_as


class _RememberedConflict(NamedTuple):
    """This is the server's reason for a conflict, and the monotonic time at which it expires."""

    reason: str
    until: float


class KnownConflicts:
    """This holds the recent type conflicts, so that later writes can leave those fields out."""

    def __init__(self) -> None:
        self._known: dict[tuple[bytes, int | None], dict[Conflict, _RememberedConflict]] = {}
        """This holds the conflicts by measurement and hour. The hour is None for InfluxDB 3, where
        a field's type is fixed for all time."""

    def __bool__(self) -> bool:
        return bool(self._known)

    def learn(self, measurement: bytes, hour: int | None, conflict: Conflict, reason: str) -> None:
        """Remember a conflict that the server has reported, for five minutes."""
        if len(self._known) >= _MOST_REMEMBERED:
            del self._known[next(iter(self._known))]
        known = _RememberedConflict(reason, time.monotonic() + _REMEMBERED_SECONDS)
        self._known.setdefault((measurement, hour), {})[conflict] = known

    def forget_old(self) -> None:
        """Drop the conflicts that have expired, so that their fields are tried again."""
        now = time.monotonic()
        for key, conflicts in list(self._known.items()):
            if all(known.until < now for known in conflicts.values()):
                del self._known[key]

    def trim(self, record: Record, measurement: bytes) -> tuple[dict[str, Value], str] | None:
        """Return the record's values without those that conflict, and the server's reason.

        Return None if no value conflicts.
        """
        reasons = {
            conflict.field: known.reason
            for hour in (None, hour_of(record))
            for conflict, known in self._known.get((measurement, hour), {}).items()
            if has_conflicting_value(record, conflict)
        }
        if not reasons:
            return None
        values = {name: value for name, value in record.values.items() if name not in reasons}
        return values, next(iter(reasons.values()))


class _Series(msgspec.Struct):
    """This lists one measurement's fields and their types."""

    name: str
    values: list[tuple[str, str]] = []


class _Result(msgspec.Struct):
    """This is the result of one InfluxQL statement."""

    series: list[_Series] = []
    error: str = ""


class _FieldKeys(msgspec.Struct):
    """This is the response to SHOW FIELD KEYS."""

    results: tuple[_Result]


class Mismatch(NamedTuple):
    """This describes a field that the server already holds with a different type."""

    description: str
    is_in_every_shard: bool


def mismatches(
    field_keys: bytes, kinds: Collection[str], fields: set[str] | None
) -> list[Mismatch] | None:
    """Compare the answer to SHOW FIELD KEYS with the types that gpustream writes.

    `fields` are those that samples can hold, or None for any. Return None if the answer is not a
    list of fields, as when the credentials may only write.
    """
    try:
        [result] = msgspec.json.decode(field_keys, type=_FieldKeys).results
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
    if result.error:
        return None
    names = {kind: name for name, kind in TYPES.items()}
    found = []
    for series in result.series:
        held: dict[str, list[str]] = {}
        for field, kind in series.values:
            held.setdefault(field, []).append(kind)
        for field, theirs in held.items():
            ours = None
            if _KIND_OF_MEASUREMENT.get(series.name, "") in kinds:
                ours = VALUE_TYPES.get(field)
            elif series.name in _SAMPLE_MEASUREMENTS and "sample" in kinds:
                ours = value_type(field) if fields is None or field in fields else None
            if ours and (others := [kind for kind in theirs if kind != names[ours]]):
                text = f"{series.name}.{field} as {' and '.join(others)}, not {names[ours]}"
                found.append(Mismatch(text, names[ours] not in theirs))
    return found
