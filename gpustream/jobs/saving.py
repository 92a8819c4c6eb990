"""Encodes the open jobs for saving, and restores them.

A start or a stop is answered only once it is on disk. If each of them wrote all the open jobs, the
cost of a burst would grow with the square of its size. So a full *snapshot* is encoded only after
samples or the passing of time have changed every job. The few jobs that were started or stopped
since then are saved beside the snapshot, as *changes*.
"""

import zlib
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from gpustream.jobs.accounting import HostAccounting, SavedAccounting
from gpustream.jobs.totals import Job

_VERSION = 1


class _Snapshot(msgspec.Struct):
    """This is the saved form of every host's open jobs and meters."""

    v: int
    hosts: dict[str, SavedAccounting]
    checksum: int = 0


class _Changes(msgspec.Struct):
    """This is the saved form of the jobs that were started or stopped since the snapshot."""

    v: int
    amends: int
    """This is the checksum of the snapshot to which these changes apply. Any later snapshot already
    includes them."""
    changed: list[Job]


class SavedJobs:
    """This caches the snapshot of the open jobs, and tracks which jobs have changed since."""

    def __init__(
        self, accounting: Mapping[str, HostAccounting], rules: Callable[[], dict[str, Any]]
    ) -> None:
        """`rules` returns the state of the rules on jobs, which is stored with them."""
        self._accounting, self._rules = accounting, rules
        self._checksum = 0
        self._snapshot: dict[str, Any] | None = None
        self._changed: dict[int, Job] = {}
        self._has_saved_changes = False
        self._restored_checksum: int | None = None

    def note_change(self, job: Job) -> None:
        """Note that one job has changed, so that it is saved without a new snapshot."""
        if self._snapshot:
            self._changed[id(job)] = job

    def discard_snapshot(self) -> None:
        """Discard the cached snapshot, because any job or device may have changed."""
        if self._snapshot:
            self._snapshot, self._changed = None, {}

    def snapshot(self) -> dict[str, Any]:
        """Return the snapshot of the jobs and their rules, encoding it only if none is cached."""
        if not self._snapshot:
            by_host = {host: accounting.saved for host, accounting in self._accounting.items()}
            hosts = msgspec.json.encode(by_host)
            self._checksum = zlib.crc32(hosts)
            jobs = {"v": _VERSION, "hosts": msgspec.Raw(hosts), "checksum": self._checksum}
            rules = {key: msgspec.Raw(msgspec.json.encode(v)) for key, v in self._rules().items()}
            self._snapshot = rules | {"jobs": jobs}
        return self._snapshot

    def slots(self) -> dict[str, msgspec.Raw]:
        """Return the changes since the snapshot, under the key with which they are saved.

        Once that key has been used it is always returned, so that old changes are overwritten.
        """
        self._has_saved_changes |= bool(self._changed)
        if not self._has_saved_changes:
            return {}
        amends = self._checksum if self._changed else 0
        changes = _Changes(_VERSION, amends, list(self._changed.values()))
        return {"changes": msgspec.Raw(msgspec.json.encode(changes))}

    def restore(self, saved: Any) -> None:
        """Merge a saved snapshot into the accounting. Raise ValueError if its version is
        another."""
        if saved["v"] != _VERSION:
            raise ValueError(f"the state has version {saved['v']}, not {_VERSION}")
        snapshot = msgspec.convert(saved, _Snapshot, str_keys=True)
        self._restored_checksum = snapshot.checksum
        for host, restored in snapshot.hosts.items():
            for meter in restored.meters.values():
                meter.interrupt()
            accounting = self._accounting[host]
            accounting.saved.meters = restored.meters | accounting.saved.meters
            _adopt(accounting, restored.jobs)
        self.discard_snapshot()

    def restore_slots(self, items: list[Any]) -> list[Any]:
        """Apply the saved changes among `items`, and return the other items. Call `restore`
        first."""
        for item in (item for item in items if "amends" in item):
            changes = msgspec.convert(item, _Changes, str_keys=True)
            if changes.amends == self._restored_checksum:
                for host in {job.tags["host"] for job in changes.changed}:
                    jobs = [job for job in changes.changed if job.tags["host"] == host]
                    _adopt(self._accounting[host], jobs)
        self.discard_snapshot()
        return [item for item in items if "amends" not in item]


def _adopt(accounting: HostAccounting, jobs: list[Job]) -> None:
    """Put saved jobs in a host's accounting, in place of any older copies of them."""
    known = {(job.id, job.start_us): job for job in (*accounting.saved.jobs, *jobs)}
    accounting.saved.jobs = sorted(known.values(), key=lambda job: job.since_us)
    for job in jobs:
        job.awaited_us, job.has_news = None, True
    accounting.rebuild_indexes()
    # If the disk was unreadable at the start, a saved job may have started again since. Only the
    # later of the two goes on running.
    for job in accounting.saved.jobs:
        if job.stop_us is None and accounting.running[job.id] is not job:
            accounting.stop(job, 0, "replaced")
    accounting.rebuild_indexes()
