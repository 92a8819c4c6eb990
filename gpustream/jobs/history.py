"""The last jobs that have ended, as the very bytes that are stored."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from gpustream.jobs.accounting import JobReport
from gpustream.records import Record

_VERSION = 1


class _Stored(msgspec.Struct):
    v: int
    number: int
    job: Record
    devices: list[Record]


class _Entry(NamedTuple):
    number: int
    name: tuple[str, str]
    """The host, and the job's id."""
    end_us: int
    data: msgspec.Raw


class JobHistory:
    def __init__(self, size: int) -> None:
        self._size = size
        self._entries: list[_Entry] = []

    def add(self, report: JobReport) -> None:
        number = self._entries[-1].number + 1 if self._entries else 0
        data = msgspec.Raw(msgspec.json.encode(_Stored(_VERSION, number, *report)))
        tags = report.job.tags
        self._entries.append(_Entry(number, (tags["host"], tags["id"]), report.job.time_us, data))
        del self._entries[: -self._size]

    def end_us(self, host: str, job_id: str) -> int:
        """When such a job last ended; -1 if none has."""
        return next((e.end_us for e in reversed(self._entries) if e.name == (host, job_id)), -1)

    def shift(self, host: str, step_us: int) -> None:
        self._entries = [
            entry._replace(end_us=entry.end_us + step_us) if entry.name[0] == host else entry
            for entry in self._entries
        ]

    def reports(self, job_id: str | None = None) -> Iterator[JobReport]:
        """Oldest first."""
        for entry in self._entries:
            if job_id in (None, entry.name[1]):
                stored = msgspec.json.decode(entry.data, type=_Stored)
                yield JobReport(stored.job, stored.devices)

    def slots(self) -> dict[str, msgspec.Raw]:
        """A new entry takes the slot of the oldest, so that one alone has to be written."""
        return {str(entry.number % self._size): entry.data for entry in self._entries}

    def restore(self, items: Iterable[Any]) -> None:
        older = sorted((msgspec.convert(item, _Stored) for item in items), key=lambda s: s.number)
        if any(stored.v != _VERSION for stored in older):
            raise ValueError(f"the history of jobs is not of version {_VERSION}")
        newer, self._entries = list(self.reports()), []
        for report in [*(JobReport(stored.job, stored.devices) for stored in older), *newer]:
            self.add(report)
