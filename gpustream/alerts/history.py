"""Keeps each device's recent firings and resolutions, for `gpustream alerts --history`."""

from collections import OrderedDict
from typing import Any, NamedTuple

import msgspec

from gpustream.records import Record, Series, is_firing

MOST_PER_DEVICE = 200
_MOST_IN_ALL = 4000
_KEY_PREFIX = "history/"

_decode = msgspec.json.Decoder(list[Record]).decode


class _EncodedRecords(NamedTuple):
    """One device's records are held as the bytes that are saved, which takes the least memory."""

    length: int = 0
    data: bytes = b"[]"


class AlertHistory:
    """This is bounded. When it is full, the device whose last alert is oldest is dropped."""

    def __init__(self) -> None:
        self._devices: OrderedDict[Series, _EncodedRecords] = OrderedDict()
        self._length = 0
        self._changed: set[Series] = set()

    def add(self, record: Record) -> None:
        """Add a firing or a resolution. If its device has too many, drop one old alert whole."""
        records = self._records_of(record.series)
        if is_firing(record) and (ending := _resolution_among(records, record)):
            # The alert was wrongly concluded to be over, or its resolution will be read again.
            records.remove(ending)
            self._keep(record.series, records)
        if any(_is_same_change(record, earlier) for earlier in records):
            return  # A Kafka consumer reads some messages again after a kill.
        records.append(record)
        if len(records) > MOST_PER_DEVICE:
            # A warning that comes and goes must not push out the device's one critical alert.
            older = records[: -MOST_PER_DEVICE // 2]
            milder = (old for old in older if old.tags.get("severity") != "critical")
            dropped_id = next(milder, records[0]).values["alert_id"]
            records = [kept for kept in records if kept.values["alert_id"] != dropped_id]
        self._keep(record.series, records)

    def records(self) -> list[Record]:
        """Return the records of every device, oldest first."""
        records = (record for series in self._devices for record in self._records_of(series))
        return sorted(records, key=lambda record: record.time_us)

    def records_of_host(self, host: str) -> list[Record]:
        """Return the records of one host's devices."""
        devices = (series for series in self._devices if series[0] == host)
        return [record for series in devices for record in self._records_of(series)]

    def forget(self, host: str) -> None:
        """Drop the records of all of a host's devices."""
        for series in [series for series in self._devices if series[0] == host]:
            self._length -= self._devices.pop(series).length
            self._changed.add(series)

    def resolution_of(self, firing: Record) -> Record | None:
        """Return the record that resolved this alert, if the history has it."""
        return _resolution_among(self._records_of(firing.series), firing)

    def take_changes(self) -> dict[str, bytes | None]:
        """Return what to save for each device that has changed since the last call."""
        changes = {}
        while self._changed:
            encoded = self._devices.get(series := self._changed.pop())
            changes[_KEY_PREFIX + "/".join(series)] = encoded.data if encoded else None
        return changes

    def restore(self, saved: dict[str, Any]) -> None:
        """Put an earlier run's history before whatever has been added in this one."""
        for key, value in saved.items():
            if key.startswith(_KEY_PREFIX) and (records := msgspec.convert(value, list[Record])):
                series = records[0].series
                self._keep(series, records + self._records_of(series))

    def _records_of(self, series: Series) -> list[Record]:
        return _decode(self._devices.get(series, _EncodedRecords()).data)

    def _keep(self, series: Series, records: list[Record]) -> None:
        self._length += len(records) - self._devices.pop(series, _EncodedRecords()).length
        self._devices[series] = _EncodedRecords(len(records), msgspec.json.encode(records))
        self._changed.add(series)
        while self._length > _MOST_IN_ALL:
            series, dropped = self._devices.popitem(last=False)
            self._length -= dropped.length
            self._changed.add(series)


def _resolution_among(records: list[Record], firing: Record) -> Record | None:
    for record in records:
        if record.values["alert_id"] == firing.values["alert_id"] and not is_firing(record):
            return record
    return None


def _is_same_change(first: Record, second: Record) -> bool:
    return all(first.values.get(name) == second.values.get(name) for name in ("alert_id", "state"))
