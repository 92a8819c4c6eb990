"""What a dialect does."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from gpustream.formats.prometheus.tally import Key, Tally
from gpustream.formats.prometheus.text import Page
from gpustream.records import Record


class Present(NamedTuple):
    samples: list[Record]
    alerts: list[Record]
    jobs: list[Record]
    tally: Tally
    now: float
    """Monotonic seconds."""
    unseen: frozenset[Key] = frozenset()
    """The counts that this scraper has yet to see at 0. scrapers.py says why."""

    def count(self, key: Key) -> int:
        return 0 if key in self.unseen else self.tally.totals[key].count

    def holders(self) -> dict[tuple[str, str], list[Record]]:
        """The jobs on each device, by its host and id."""
        holders: dict[tuple[str, str], list[Record]] = {}
        for job in self.jobs:
            for device in filter(None, str(job.values.get("devices", "")).split(",")):
                holders.setdefault((job.tags["host"], device), []).append(job)
        return holders


class Dialect(ABC):
    def fields(self) -> dict[str, str]:
        """Those that it needs a source to watch, each with its name in this dialect."""
        return {}

    def observe(self, record: Record, tally: Tally, now: float) -> None:  # noqa: B027
        """Called with every record, for what it counts besides events."""

    def problem(self, samples: list[Record]) -> str | None:
        """Return why it can serve nothing of these samples, if its options rule them all out."""
        return None

    @abstractmethod
    def write(self, page: Page, present: Present) -> None: ...
