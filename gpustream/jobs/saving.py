"""The stored form of the open jobs.

A start or a stop is answered only once it is on disk. If each wrote all the open jobs, a burst of
them would cost the square of their number. So the jobs are encoded whole only when samples or time
have changed them all, and the few that were started or stopped since are stored beside that.
"""

import zlib
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from gpustream.jobs.accounting import HostAccounting, SavedAccounting
from gpustream.jobs.totals import Job

_VERSION = 1


class _Whole(msgspec.Struct):
    v: int
    hosts: dict[str, SavedAccounting]
    checksum: int = 0


class _Changes(msgspec.Struct):
    v: int
    amends: int
    """This is the checksum of the snapshot to which these changes apply. A later snapshot includes
    them."""
    changed: list[Job]


class SavedJobs:
    def __init__(
        self, accounting: Mapping[str, HostAccounting], rules: Callable[[], dict[str, Any]]
    ) -> None:
        """`rules` returns the state of the rules on jobs, which is stored with them."""
        self._books, self._rules = accounting, rules
        self._checksum = 0
        self._whole: dict[str, Any] | None = None
        self._changed: dict[int, Job] = {}
        self._has_slot = False
        self._restored_checksum: int | None = None

    def note_change(self, job: Job) -> None:
        if self._whole:
            self._changed[id(job)] = job

    def outdate(self) -> None:
        """Note that any job or device may have changed."""
        if self._whole:
            self._whole, self._changed = None, {}

    def whole(self) -> dict[str, Any]:
        if not self._whole:
            hosts = msgspec.json.encode({host: own.pages for host, own in self._books.items()})
            self._checksum = zlib.crc32(hosts)
            jobs = {"v": _VERSION, "hosts": msgspec.Raw(hosts), "checksum": self._checksum}
            rules = {key: msgspec.Raw(msgspec.json.encode(v)) for key, v in self._rules().items()}
            self._whole = rules | {"jobs": jobs}
        return self._whole

    def slots(self) -> dict[str, msgspec.Raw]:
        """Return the changes since the last snapshot.

        A slot that is no longer needed is overwritten with an empty value.
        """
        self._has_slot |= bool(self._changed)
        if not self._has_slot:
            return {}
        amends = self._checksum if self._changed else 0
        changes = _Changes(_VERSION, amends, list(self._changed.values()))
        return {"changes": msgspec.Raw(msgspec.json.encode(changes))}

    def restore(self, saved: Any) -> None:
        """Add a stored whole to the books. Raises ValueError if it is of another version."""
        if saved["v"] != _VERSION:
            raise ValueError(f"the state has version {saved['v']}, not {_VERSION}")
        whole = msgspec.convert(saved, _Whole, str_keys=True)
        self._restored_checksum = whole.checksum
        for host, pages in whole.hosts.items():
            for meter in pages.meters.values():
                meter.interrupt()
            accounting = self._books[host]
            accounting.pages.meters = pages.meters | accounting.pages.meters
            _adopt(accounting, pages.jobs)
        self.outdate()

    def restore_slots(self, items: list[Any]) -> list[Any]:
        """Apply the stored changes, after `restore`, and return the other items."""
        for item in (item for item in items if "amends" in item):
            changes = msgspec.convert(item, _Changes, str_keys=True)
            if changes.amends == self._restored_checksum:
                for host in {job.tags["host"] for job in changes.changed}:
                    _adopt(
                        self._books[host], [j for j in changes.changed if j.tags["host"] == host]
                    )
        self.outdate()
        return [item for item in items if "amends" not in item]


def _adopt(accounting: HostAccounting, jobs: list[Job]) -> None:
    """Put stored jobs in the books, in place of any older copies of them."""
    known = {(job.id, job.start_us): job for job in (*accounting.pages.jobs, *jobs)}
    accounting.pages.jobs = sorted(known.values(), key=lambda job: job.since_us)
    for job in jobs:
        job.awaited_us, job.has_news = None, True
    accounting.review()
    # If the disk was unreadable at the start, the saved jobs are merged with those seen since.
    for job in accounting.pages.jobs:
        if job.stop_us is None and accounting.running[job.id] is not job:
            accounting.stop(job, 0, "replaced")
    accounting.review()
