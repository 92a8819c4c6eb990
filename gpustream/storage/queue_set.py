"""Every sink's queue, and what a save has to do for them."""

import logging
import math
from collections.abc import Iterator
from typing import Any

import anyio
import msgspec

from gpustream import places
from gpustream.records import Record
from gpustream.storage.disk import SavePlan, SaveResult
from gpustream.storage.queue import Counts, Queue
from gpustream.storage.set_aside import identity
from gpustream.storage.spool.files import BOOKS, KEY, SegmentWrite, SpoolScan
from gpustream.storage.spool.lane import Lane
from gpustream.storage.spool.segment import Manifest, Segment
from gpustream.throttle import Throttle
from gpustream.wording import counted

logger = logging.getLogger(__name__)

_FRESH_SECONDS = 2.0


def _within(folder: str, files: dict[str, Manifest]) -> dict[str, Manifest]:
    start = f"{folder}/"
    return {name.removeprefix(start): one for name, one in files.items() if name.startswith(start)}


def _books(name: str, queue: Queue, is_last: bool) -> dict[str, Any]:
    books = {"sink": name, "announced": queue.announced, **vars(queue.counts)}
    aside = (entry.record for entry in queue.set_aside.entries)
    if durable := [record for record in aside if queue.lane_of(record.kind).is_durable]:
        books["set_aside"] = durable
    if queue.written_early:
        books["written_early"] = list(queue.written_early.values())
    if queue.is_read_again:
        unsaved = queue.count_in_memory_only()
        return books | {key: vars(queue.counts)[key] - unsaved for key in ("received", "queued")}
    heads = (lane.head for lane in queue.lanes if not lane.is_durable)
    arrived = min((head.arrived for head in heads if head), default=-math.inf)
    if arrived > -math.inf and not is_last and anyio.current_time() - arrived < _FRESH_SECONDS:
        books["in_flight"] = queue.count_in_memory_only()
    return books


class QueueSet:
    def __init__(self) -> None:
        self.by_name: dict[str, Queue] = {}
        """With those of sinks that have gone, which wait for a sink of their name."""
        self.in_use: list[Queue] = []
        self._filings: list[tuple[Lane, Segment, SegmentWrite]] = []
        self._wanted: list[tuple[str, Queue, Lane, Segment]] = []
        self._damage_log = Throttle()

    def get(self, name: str) -> Queue:
        if name not in self.by_name:
            self.by_name[name] = Queue(0)
        return self.by_name[name]

    def resume(self, saved: dict[str, Any], survey: SpoolScan) -> None:
        names = {places.distinct_name(name): name for name in self.by_name}
        books = {
            key.split("/")[1]: value
            for key, value in saved.items()
            if key.startswith(KEY) and key.endswith(f"/{BOOKS}")
        }
        for folder in books.keys() | {name.partition("/")[0] for name in survey.files}:
            own = books.get(folder, {"sink": names.get(folder, folder)})
            queue = self.get(own["sink"])
            counts, lost_before = msgspec.convert(own, Counts), queue.counts.lost
            aside = msgspec.convert(own.get("set_aside", []), list[Record])
            queue.resume(counts, _within(folder, survey.files), aside)
            early = msgspec.convert(own.get("written_early", []), list[Record])
            queue.written_early |= {identity(record): record for record in early}
            gone = sum(manifest.length for manifest in _within(folder, survey.missing).values())
            from_memory = max(queue.counts.lost - lost_before - counts.lost - gone, 0)
            # Records that had only just been queued at the last save were probably written before
            # the kill, so they raise no alert. The first release did not save how many those were.
            in_flight = own.get("in_flight", 0 if "announced" in own else from_memory)
            queue.announced += own.get("announced", counts.lost) + min(in_flight, from_memory)
            if gone := min(gone, queue.counts.dropped - queue.counts.damaged):
                queue.counts.damaged += gone
                logger.error(
                    "%s: spool files with %s have gone", own["sink"], counted(gone, "record")
                )

    def orphans(self) -> dict[str, Queue]:
        unused = ((name, queue) for name, queue in self.by_name.items() if queue not in self.in_use)
        return {name: queue for name, queue in unused if queue.counts.queued}

    def saved_counts(self, is_last: bool = False) -> dict[str, Any]:
        """Return what is saved of each queue whose sink is there, or that has a backlog."""
        return {
            f"{KEY}{places.distinct_name(name)}/{BOOKS}": _books(name, queue, is_last)
            if queue in self.in_use or queue.counts.queued
            else None
            for name, queue in self.by_name.items()
        }

    def waiting(self) -> list[Segment]:
        """The oldest of each lane that is kept on disk."""
        lanes = (
            lane
            for queue in self.in_use
            if queue.counts.queued
            for lane in queue.lanes
            if lane.is_durable
        )
        return [oldest for lane in lanes if (oldest := lane.oldest)]

    def has_spent_files(self) -> bool:
        return any(lane.removed for queue in self.in_use for lane in queue.lanes)

    def needs_the_disk(self) -> bool:
        """At once: to read a backlog on, or so that a kill does not repeat an alert."""
        for queue in self.in_use:
            has_sent_filed = queue.alerts.has_given_up_filed or queue.events.has_given_up_filed
            if has_sent_filed or queue.set_aside.is_changed:
                return True
            if queue.counts.queued and any(lane.wanted() for lane in queue.lanes):
                return True
        return False

    def plan(self, work: SavePlan) -> None:
        self._filings, self._wanted = [], []
        for folder, queue, lane in self._lanes():
            queue.set_aside.is_changed = False
            self._filings += ((lane, *pair) for pair in lane.filings(folder))
            work.removed += (f"{folder}/{name}" for name in lane.removed)
            if queue in self.in_use:
                self._wanted += ((f"{folder}/{s.name}", queue, lane, s) for s in lane.wanted())
        work.filings = [filing for _, _, filing in self._filings]
        work.wanted = [entry[0] for entry in self._wanted]

    def conclude(self, work: SavePlan, outcome: SaveResult) -> None:
        if outcome.is_committed:
            removed = {name.partition("/")[2] for name in work.removed}
            for _, _, lane in self._lanes() if removed else ():
                lane.removed = [name for name in lane.removed if name not in removed]
            for lane, segment, filing in self._filings:
                if filing.name in outcome.filed:
                    lane.confirm(segment, filing, outcome.filed[filing.name])
        for name, queue, lane, segment in self._wanted:
            if name in outcome.read and (missing := lane.fill(segment, outcome.read[name])):
                queue.lose(missing)
                queue.counts.damaged += max(missing, 0)
                if missing > 0 and self._damage_log.allows():
                    skipped = counted(missing, "record")
                    logger.error(
                        "the spool file %s is damaged; %s skipped and counted", name, skipped
                    )
        self._filings, self._wanted = [], []

    def _lanes(self) -> Iterator[tuple[str, Queue, Lane]]:
        for name, queue in self.by_name.items():
            for lane in queue.lanes:
                yield places.distinct_name(name), queue, lane
