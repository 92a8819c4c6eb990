"""Fields that the server holds with another type.

InfluxDB refuses a whole point for one such field. So the sink learns of the field from the refusal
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

_OF_SAMPLES = {"gpu", *(f"gpu_{entity}" for entity in get_args(Entity))}
_OF_KINDS = {"gpu_event": "event", "gpu_alert": "alert", "gpu_job": "job"}


def hour_of(record: Record) -> int:
    """1.x and 2.x fix a field's type anew in each shard, and a shard covers whole hours."""
    return record.time_us // _HOUR_US


def holds(record: Record, conflict: Conflict) -> bool:
    return type(record.values.get(conflict.field)) is conflict.sent_as


class _Known(NamedTuple):
    reason: str
    until: float


class Conflicts:
    def __init__(self) -> None:
        self._known: dict[tuple[bytes, int | None], dict[Conflict, _Known]] = {}
        """By measurement and hour. The hour is None where a type holds for all time."""

    def __bool__(self) -> bool:
        return bool(self._known)

    def learn(self, measurement: bytes, hour: int | None, conflict: Conflict, reason: str) -> None:
        if len(self._known) >= _MOST_REMEMBERED:
            del self._known[next(iter(self._known))]
        known = _Known(reason, time.monotonic() + _REMEMBERED_SECONDS)
        self._known.setdefault((measurement, hour), {})[conflict] = known

    def forget_old(self) -> None:
        now = time.monotonic()
        for key, conflicts in list(self._known.items()):
            if all(known.until < now for known in conflicts.values()):
                del self._known[key]

    def trim(self, record: Record, measurement: bytes) -> tuple[dict[str, Value], str] | None:
        """Return the values that the server can take and why, or None if it can take them all."""
        reasons = {
            conflict.field: known.reason
            for hour in (None, hour_of(record))
            for conflict, known in self._known.get((measurement, hour), {}).items()
            if holds(record, conflict)
        }
        if not reasons:
            return None
        values = {name: value for name, value in record.values.items() if name not in reasons}
        return values, next(iter(reasons.values()))


class _Series(msgspec.Struct):
    name: str
    values: list[tuple[str, str]] = []


class _Result(msgspec.Struct):
    series: list[_Series] = []
    error: str = ""


class _FieldKeys(msgspec.Struct):
    results: tuple[_Result]


class Mismatch(NamedTuple):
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
    names, found = {kind: name for name, kind in TYPES.items()}, []
    for series in result.series:
        held: dict[str, list[str]] = {}
        for field, kind in series.values:
            held.setdefault(field, []).append(kind)
        for field, theirs in held.items():
            own = None
            if _OF_KINDS.get(series.name, "") in kinds:
                own = VALUE_TYPES.get(field)
            elif series.name in _OF_SAMPLES and "sample" in kinds:
                own = value_type(field) if fields is None or field in fields else None
            if own and (others := [kind for kind in theirs if kind != names[own]]):
                text = f"{series.name}.{field} as {' and '.join(others)}, not {names[own]}"
                found.append(Mismatch(text, names[own] not in theirs))
    return found
