"""Lets each scraper see a count of events at 0 before it sees it rise.

Prometheus's `increase` and `rate` measure the growth between two scrapes of a series. A series that
first appears at 1 has not grown, so the first Xid of each code would be missed, and that is often
the only one. There are too many codes to serve them all at 0 in advance. Instead, a count is served
as 0 in the first scrape that has it, and in full from the next.

Each scraper is followed apart, since two Prometheus servers often scrape one agent. A count that is
not new is never served as 0, which would look like a reset and a rise.
"""

from collections.abc import Hashable

from gpustream import node
from gpustream.formats.prometheus.tally import Key, Tally

MOST_SCRAPERS = 1024
# Just after the agent's start every scraper is unknown, though it may have scraped for months.
_RECENT_US = 300_000_000


class Scrapers:
    """This remembers which event counts each scraper has already seen."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._started_us = node.now_us()
        self._seen: dict[Hashable, int] = {}
        """This holds, for each scraper, how many counters existed at its last scrape."""

    def note_scrape(self, scraper: Hashable, is_prometheus: bool) -> frozenset[Key]:
        """Return the counts that this scrape is to give as 0."""
        tally, seen = self._tally, self._seen.pop(scraper, None)
        self._seen[scraper] = tally.created
        if len(self._seen) > MOST_SCRAPERS:
            del self._seen[next(iter(self._seen))]
        if seen is not None:
            totals = tally.totals.items() if seen < tally.created else ()
            return frozenset(key for key, total in totals if total.number >= seen)
        recent_us = node.now_us() - _RECENT_US
        if not is_prometheus or self._started_us < recent_us:
            return frozenset()
        # An old fault that is read from the kernel log at the start is no rise.
        return frozenset(
            key for key, total in tally.totals.items() if total.latest.time_us > recent_us
        )
