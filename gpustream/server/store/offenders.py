"""Ranks hosts or GPUs by their past faults, and gives the evidence for each."""

from collections import Counter
from sqlite3 import Connection
from typing import Any, Literal, NamedTuple

from gpustream.events import BOOT
from gpustream.records import SEVERITIES, Record
from gpustream.server.hosts import board_of, slot_of
from gpustream.server.store import history
from gpustream.server.store.history import Entry, Search

By = Literal["host", "serial"]
MOST_EVIDENCE = 200
"""The kinds and the places are worked out from this many of an offender's latest faults."""
_MOST_LISTED = 10
# A fault that comes later than this after the last one is not said to have come back.
_RETURN_US = 30 * 86_400_000_000


class Fault(NamedTuple):
    """This is one alert that counts against an offender."""

    entry: Entry
    came_back: bool
    """The same fault had been there before a reset or a reboot."""

    def summary(self) -> dict[str, Any]:
        """Return what `gpustream offenders --json` says of it."""
        alert = self.entry.record
        facts = {"time_us": alert.time_us, "host": alert.tags["host"], "kind": kind_of(alert)}
        facts |= {"severity": SEVERITIES[alert.rank], "alert_id": alert.values["alert_id"]}
        return facts | {"came_back": self.came_back}


class Offender(NamedTuple):
    """This is one row of the ranking."""

    name: str
    faults: int
    score: float
    latest: list[Fault]
    """These are its latest faults, the newest first."""

    def kinds(self) -> dict[str, int]:
        """Return how often each kind of fault has occurred, the commonest first."""
        return dict(Counter(kind_of(fault.entry.record) for fault in self.latest).most_common())

    def came_back(self) -> int:
        """Return how many of the faults came back after a reset or a reboot."""
        return sum(fault.came_back for fault in self.latest)

    def places(self, by: By) -> list[str]:
        """Return the slots in which a GPU has failed, or the GPUs that have failed in a host."""
        alerts = (fault.entry.record.tags for fault in self.latest)
        on_gpus = (tags for tags in alerts if tags["entity"] == "gpu" or "parent" in tags)
        names = (
            f"{tags['host']} {slot_of(tags)}" if by == "serial" else board_of(tags) or tags["id"]
            for tags in on_gpus
        )
        return list(dict.fromkeys(names))

    def summary(self, by: By) -> dict[str, Any]:
        """Return the row that `gpustream offenders --json` prints."""
        return {
            by: self.name,
            "faults": self.faults,
            "score": self.score,
            "last_us": self.latest[0].entry.record.time_us,
            "kinds": self.kinds(),
            "came_back": self.came_back(),
            "slots" if by == "serial" else "serials": self.places(by),
            "latest": [fault.summary() for fault in self.latest[:_MOST_LISTED]],
        }


def kind_of(alert: Record) -> str:
    """Return an alert's rule, with its code if it has one, such as `xid 79`."""
    return " ".join(filter(None, (alert.tags["rule"], alert.tags.get("code"))))


def rank(db: Connection, by: By, until_us: int, limit: int) -> list[Offender]:
    """Return the worst offenders as they stood at `until_us`, the worst first."""
    column, weights = ("host", "host_weight") if by == "host" else ("board", "weight")
    end = history.id_at(until_us + 1000)
    rows = db.execute(
        f"SELECT {column}, count(*), sum({weights}) FROM history INDEXED BY faults_by_{column} "
        f"WHERE weight > 0 AND id < ? AND {column} > '' GROUP BY 1 ORDER BY 3 DESC, 1 LIMIT ?",
        (end, limit),
    ).fetchall()
    growth = history.growth_at(until_us)
    return [
        Offender(name, count, float(f"{weight / growth:.4g}"), _faults(db, column, name, end))
        for name, count, weight in rows
    ]


def _faults(db: Connection, column: str, name: str, end: int) -> list[Fault]:
    """Return an offender's latest faults, the newest first."""
    rows = db.execute(
        f"SELECT id, record, resolution, NULL, board FROM history INDEXED BY faults_by_{column} "
        f"WHERE weight > 0 AND {column} = ? AND id < ? ORDER BY id DESC LIMIT ?",
        (name, end, MOST_EVIDENCE),
    ).fetchall()
    faults = []
    previous: dict[object, Entry] = {}
    boots: dict[str, list[int]] = {}
    for *row, board in reversed(rows):
        alert = (entry := history.entry_of(tuple(row))).record
        same_fault = board or alert.series, kind_of(alert)
        earlier = previous.get(same_fault)
        faults.append(Fault(entry, bool(earlier and _came_back(db, earlier, alert, boots))))
        previous[same_fault] = entry
    return faults[::-1]


def _came_back(db: Connection, earlier: Entry, alert: Record, boots: dict[str, list[int]]) -> bool:
    """Return whether a reset, a reboot or a move lies between two faults of one kind.

    `boots` caches the times at which each host has booted.
    """
    first, ending, host = earlier.record, earlier.resolution, alert.tags["host"]
    if alert.time_us - (ending or first).time_us > _RETURN_US:
        return False
    if first.tags["host"] != host or (ending and ending.values.get("reason") == "reset"):
        return True
    if host not in boots:
        search = Search(("notice",), hosts=(host,), rules=(BOOT,), limit=MOST_EVIDENCE)
        events = (entry.record for entry in history.find(db, search))
        boots[host] = [int(event.values.get("since_us", event.time_us)) for event in events]
    return any(first.time_us < boot_us <= alert.time_us for boot_us in boots[host])
