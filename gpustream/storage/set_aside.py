"""Holds the records that keep failing while their server accepts others, to be retried later."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from gpustream.records import Record

MOST_RECORDS = 1000


def order_key(record: Record) -> Hashable | None:
    """Return a key such that records with the same key must be written in order.

    A resolution that overtook its firing would leave the alert firing for good, and the same goes
    for the end of a job. Samples and events carry their own time and mean the same in any order, so
    their key is None.
    """
    if record.kind == "alert":
        return record.values.get("alert_id")
    return record.series if record.kind == "job" else None


def identity(record: Record) -> Hashable:
    """Return a hashable value that tells this record from the others in its queue."""
    return record.kind, record.time_us, record.series, order_key(record)


@dataclass(eq=False)
class SetAsideRecord:
    """This is a record that has been set aside, with the history of its failures."""

    record: Record
    commit: int
    failures: int = 0
    first_failure: float = math.inf
    """This is the monotonic time of the record's first failure."""
    next_attempt: float = -math.inf
    """This is when the record is tried again, by the event loop's clock."""
    failures_after_success: int = 0
    """This counts the record's failures that came after the server had accepted another record.
    Each is evidence that the record is at fault, and not the server."""
    written_before: float = math.inf
    """This is how many records the sink had written when this record last failed."""
    is_inherited: bool = False
    """This is true if an earlier run set the record aside."""


class SetAside:
    """This holds a queue's set-aside records, and the later records that must follow them."""

    def __init__(self) -> None:
        self.entries: list[SetAsideRecord] = []
        """This lists the set-aside records, oldest first."""
        self.is_changed = False
        """This is true if a record has been added or removed since the last save was planned."""
        self._keys: Counter[Hashable] = Counter()

    @property
    def is_full(self) -> bool:
        """This is true if no more records may be set aside, so the oldest must be written or
        rejected.
        """
        return len(self.entries) >= MOST_RECORDS

    def add(self, record: Record, commit: int) -> SetAsideRecord:
        """Set a record aside, and return its entry."""
        self.entries.append(entry := SetAsideRecord(record, commit))
        if (key := order_key(record)) is not None:
            self._keys[key] += 1
        self.is_changed = True
        return entry

    def remove(self, entry: SetAsideRecord) -> None:
        """Remove an entry, because its record has been written, rejected or withdrawn."""
        self.entries.remove(entry)
        self._keys -= Counter([order_key(entry.record)])
        self.is_changed = True

    def holds_back(self, record: Record) -> bool:
        """Return whether this record must wait for a set-aside record with the same order key."""
        return order_key(record) in self._keys

    def next_entry(self) -> SetAsideRecord | None:
        """Return the entry to retry next: the first that is due, or the oldest if this is full."""
        if not self.entries:
            return None
        if self.is_full:
            return self.entries[0]
        return min(self._unblocked_entries(), key=lambda entry: entry.next_attempt, default=None)

    def withdraw(self, hosts: dict[str, int]) -> int:
        """Remove each host's records up to the commit given for it, and return their number."""
        gone = [
            entry
            for entry in self.entries
            if entry.commit <= hosts.get(entry.record.tags["host"], -1)
        ]
        for entry in gone:
            self.remove(entry)
        return len(gone)

    def _unblocked_entries(self) -> Iterator[SetAsideRecord]:
        """Yield the entries that need not wait for an earlier entry with the same order key."""
        seen = set()
        for entry in self.entries:
            if (key := order_key(entry.record)) is None or key not in seen:
                yield entry
            seen.add(key)
