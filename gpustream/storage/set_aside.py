"""Holds the records that keep failing while their server takes others, for further attempts."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from gpustream.records import Record

MOST_RECORDS = 1000


def order_key(record: Record) -> Hashable | None:
    """Return a key. Records with the same key must be written in order, and None means that order
    does not matter.

    A resolution that came before its firing would leave the alert firing for good, and likewise
    for the end of a job. Samples and events carry their own time, and mean the same in any order.
    """
    if record.kind == "alert":
        return record.values.get("alert_id")
    return record.series if record.kind == "job" else None


def identity(record: Record) -> Hashable:
    return record.kind, record.time_us, record.series, order_key(record)


@dataclass(eq=False)
class SetAsideRecord:
    record: Record
    commit: int
    failures: int = 0
    first_failure: float = math.inf
    next_attempt: float = -math.inf
    proofs: int = 0
    """How many of its failures came after the server had taken another record."""
    written_before: float = math.inf
    """How many records the sink had written at its last failure."""
    is_inherited: bool = False
    """Whether an earlier run set it aside."""


class SetAside:
    def __init__(self) -> None:
        self.entries: list[SetAsideRecord] = []
        """The oldest comes first."""
        self.is_changed = False
        """Whether a record has come or gone since the last save."""
        self._keys: Counter[Hashable] = Counter()

    @property
    def is_full(self) -> bool:
        return len(self.entries) >= MOST_RECORDS

    def add(self, record: Record, commit: int) -> SetAsideRecord:
        self.entries.append(entry := SetAsideRecord(record, commit))
        if (key := order_key(record)) is not None:
            self._keys[key] += 1
        self.is_changed = True
        return entry

    def remove(self, entry: SetAsideRecord) -> None:
        self.entries.remove(entry)
        self._keys -= Counter([order_key(entry.record)])
        self.is_changed = True

    def holds_back(self, record: Record) -> bool:
        """Return whether this record must follow one that is here."""
        return order_key(record) in self._keys

    def next_entry(self) -> SetAsideRecord | None:
        """Return the entry whose attempt is due first. With no room left, that is the oldest."""
        if not self.entries:
            return None
        if self.is_full:
            return self.entries[0]
        return min(self._free_entries(), key=lambda entry: entry.next_attempt, default=None)

    def withdraw(self, hosts: dict[str, int]) -> int:
        """Remove each host's records up to a commit, and return how many there were."""
        gone = [one for one in self.entries if one.commit <= hosts.get(one.record.tags["host"], -1)]
        for entry in gone:
            self.remove(entry)
        return len(gone)

    def _free_entries(self) -> Iterator[SetAsideRecord]:
        seen = set()
        for entry in self.entries:
            if (key := order_key(entry.record)) is None or key not in seen:
                yield entry
            seen.add(key)
