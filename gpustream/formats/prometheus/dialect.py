"""Defines the interface of a dialect, which decides the names, units and labels on `/metrics`."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from gpustream.formats.prometheus.tally import Key, Tally
from gpustream.formats.prometheus.text import Page
from gpustream.records import Record


class ScrapeInput(NamedTuple):
    """This holds everything from which one scrape's page is written."""

    samples: list[Record]
    alerts: list[Record]
    jobs: list[Record]
    tally: Tally
    now: float
    """This is the time of the scrape, in monotonic seconds."""
    unseen: frozenset[Key] = frozenset()
    """This scraper has yet to see these event counts at 0. `scrapers` explains why it must."""
    is_blind: bool | None = None
    """This is true if a fault could be going unnoticed, and None if that is not known."""

    def count(self, key: Key) -> int:
        """Return the event count to serve, which is 0 if it is new to this scraper."""
        return 0 if key in self.unseen else self.tally.totals[key].count

    def holders(self) -> dict[tuple[str, str], list[Record]]:
        """Return the jobs that hold each device, keyed by the device's host and id."""
        holders: dict[tuple[str, str], list[Record]] = {}
        for job in self.jobs:
            for device in filter(None, str(job.values.get("devices", "")).split(",")):
                holders.setdefault((job.tags["host"], device), []).append(job)
        return holders


class Dialect(ABC):
    """A subclass of this writes the page in the way that one program's dashboards expect."""

    def fields(self) -> dict[str, str]:
        """Return the fields that a source must watch, each with its name in this dialect."""
        return {}

    def observe(self, record: Record, tally: Tally, now: float) -> None:  # noqa: B027
        """Look at a record as it passes, and add to `tally` anything that this dialect counts.

        The sink itself has already counted the events.
        """

    def problem(self, samples: list[Record]) -> str | None:
        """Return why nothing can be served, if the dialect's options exclude all these samples."""
        return None

    def write_devices(self, page: Page, present: ScrapeInput) -> None:
        """Add the series that are about devices, which is all but `write_events` and
        `write_alerts` add."""
        self.write(page, present)

    @abstractmethod
    def write(self, page: Page, present: ScrapeInput) -> None:
        """Add this dialect's series to the page."""
