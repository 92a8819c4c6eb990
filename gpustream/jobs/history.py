"""Keeps the reports of the most recently ended jobs, for `job list` and `job show`.

Each report is held as the JSON that is saved, so a save does not have to encode it again.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from gpustream.jobs.accounting import JobReport
from gpustream.records import Record

_VERSION = 1


class _StoredReport(msgspec.Struct):
    """This is the saved form of one report. `number` counts up, and gives the reports' order."""

    v: int
    number: int
    job: Record
    devices: list[Record]


class _HistoryEntry(NamedTuple):
    """This is an encoded report, with the facts that are needed without decoding it."""

    number: int
    name: tuple[str, str]
    """This is the job's host and its id."""
    end_us: int
    data: msgspec.Raw


class JobHistory:
    """This holds the final reports of the last `size` jobs that have ended."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._entries: list[_HistoryEntry] = []

    def add(self, report: JobReport) -> None:
        """Add a job's final report, and drop the oldest report if the history is full."""
        number = self._entries[-1].number + 1 if self._entries else 0
        data = msgspec.Raw(msgspec.json.encode(_StoredReport(_VERSION, number, *report)))
        tags = report.job.tags
        self._entries.append(
            _HistoryEntry(number, (tags["host"], tags["id"]), report.job.time_us, data)
        )
        del self._entries[: -self._size]

    def end_us(self, host: str, job_id: str) -> int:
        """Return the time at which a job of this id last ended on this host, or -1 if none has."""
        return next((e.end_us for e in reversed(self._entries) if e.name == (host, job_id)), -1)

    def shift(self, host: str, step_us: int) -> None:
        """Move the end times of a host's jobs by the amount that its clock was set."""
        self._entries = [
            entry._replace(end_us=entry.end_us + step_us) if entry.name[0] == host else entry
            for entry in self._entries
        ]

    def reports(self, job_id: str | None = None) -> Iterator[JobReport]:
        """Yield every report, or only those of one job id, oldest first."""
        for entry in self._entries:
            if job_id in (None, entry.name[1]):
                stored = msgspec.json.decode(entry.data, type=_StoredReport)
                yield JobReport(stored.job, stored.devices)

    def slots(self) -> dict[str, msgspec.Raw]:
        """Return the encoded reports, each under the key with which it is saved.

        A new report takes the key of the one that it displaces, so a save writes only that key.
        """
        return {str(entry.number % self._size): entry.data for entry in self._entries}

    def restore(self, items: Iterable[Any]) -> None:
        """Put saved reports ahead of those added since. Raise ValueError if the version is
        another."""
        older = sorted(
            (msgspec.convert(item, _StoredReport) for item in items), key=lambda s: s.number
        )
        if any(stored.v != _VERSION for stored in older):
            raise ValueError(f"the history of jobs is not of version {_VERSION}")
        newer, self._entries = list(self.reports()), []
        for report in [*(JobReport(stored.job, stored.devices) for stored in older), *newer]:
            self.add(report)
