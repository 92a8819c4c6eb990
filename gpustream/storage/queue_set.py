"""Holds every sink's queue, and works out what each save must write, read and delete for them."""

import logging
import math
from collections.abc import Iterator
from typing import Any

import anyio
import msgspec

from gpustream import places
from gpustream.records import Record
from gpustream.storage.disk_writer import SavePlan, SaveResult
from gpustream.storage.queue import Counts, Queue
from gpustream.storage.set_aside import identity
from gpustream.storage.spool.files import COUNTS_KEY, KEY_PREFIX, SegmentWrite, SpoolScan
from gpustream.storage.spool.lane import Lane
from gpustream.storage.spool.segment import Manifest, Segment
from gpustream.throttle import Throttle
from gpustream.wording import counted

logger = logging.getLogger(__name__)

# Records that have waited for less than this are taken to be on their way to a working sink.
_FRESH_SECONDS = 2.0


def _within(folder: str, files: dict[str, Manifest]) -> dict[str, Manifest]:
    """Return the manifests of the files in one sink's folder, by their names within that folder."""
    start = f"{folder}/"
    return {
        name.removeprefix(start): manifest
        for name, manifest in files.items()
        if name.startswith(start)
    }


def _saved_form(name: str, queue: Queue, is_last: bool) -> dict[str, Any]:
    """Return a queue's entry in state.db: its counts, and its records set aside or written early.

    `in_flight` counts the records in memory that are probably about to be sent, so that losing them
    in a kill raises no alert.
    """
    saved = {"sink": name, "announced": queue.announced, **vars(queue.counts)}
    aside = (entry.record for entry in queue.set_aside.entries)
    if durable := [record for record in aside if queue.lane_of(record.kind).is_durable]:
        saved["set_aside"] = durable
    if queue.written_early:
        saved["written_early"] = list(queue.written_early.values())
    if queue.is_read_again:
        # After a kill the source gives these records again, and they must not be counted twice.
        unsaved = queue.count_in_memory_only()
        return saved | {key: vars(queue.counts)[key] - unsaved for key in ("received", "queued")}
    heads = (lane.head for lane in queue.lanes if not lane.is_durable)
    arrived = min((head.arrived for head in heads if head), default=-math.inf)
    if arrived > -math.inf and not is_last and anyio.current_time() - arrived < _FRESH_SECONDS:
        saved["in_flight"] = queue.count_in_memory_only()
    return saved


class QueueSet:
    """This holds the queues by their sinks' names, and connects them to each save."""

    def __init__(self) -> None:
        self.by_name: dict[str, Queue] = {}
        """This maps a sink's name to its queue. The queue of a sink that was removed stays here, in
        case a sink of that name returns."""
        self.in_use: list[Queue] = []
        """This lists the queues whose sinks are in the running pipeline."""
        self._writes: list[tuple[Lane, Segment, SegmentWrite]] = []
        """This holds the writes of the save in progress, each with its lane and segment."""
        self._reads: list[tuple[str, Queue, Lane, Segment]] = []
        """This holds the files that the save in progress reads, each with where its records go."""
        self._damage_log = Throttle()

    def get(self, name: str) -> Queue:
        """Return the queue of the sink with this name, creating an empty queue if there is none."""
        if name not in self.by_name:
            self.by_name[name] = Queue(0)
        return self.by_name[name]

    def resume(self, saved: dict[str, Any], scan: SpoolScan) -> None:
        """Restore each queue from the last run's saved counts and the files that it left."""
        names = {places.distinct_name(name): name for name in self.by_name}
        by_folder = {
            key.split("/")[1]: value
            for key, value in saved.items()
            if key.startswith(KEY_PREFIX) and key.endswith(f"/{COUNTS_KEY}")
        }
        for folder in by_folder.keys() | {name.partition("/")[0] for name in scan.files}:
            entry = by_folder.get(folder, {"sink": names.get(folder, folder)})
            queue = self.get(entry["sink"])
            counts = msgspec.convert(entry, Counts)
            lost_before = queue.counts.lost
            aside = msgspec.convert(entry.get("set_aside", []), list[Record])
            queue.resume(counts, _within(folder, scan.files), aside)
            early = msgspec.convert(entry.get("written_early", []), list[Record])
            queue.written_early |= {identity(record): record for record in early}
            gone = sum(manifest.length for manifest in _within(folder, scan.missing).values())
            from_memory = max(queue.counts.lost - lost_before - counts.lost - gone, 0)
            # Records that had only just been queued at the last save were probably written before
            # the kill, so they raise no alert. The first release did not save how many those were.
            in_flight = entry.get("in_flight", 0 if "announced" in entry else from_memory)
            queue.announced += entry.get("announced", counts.lost) + min(in_flight, from_memory)
            if gone := min(gone, queue.counts.dropped - queue.counts.damaged):
                queue.counts.damaged += gone
                logger.error(
                    "%s: spool files with %s have gone", entry["sink"], counted(gone, "record")
                )

    def orphans(self) -> dict[str, Queue]:
        """Return, by name, the queues that hold records for a sink that is no longer in the
        pipeline.
        """
        unused = ((name, queue) for name, queue in self.by_name.items() if queue not in self.in_use)
        return {name: queue for name, queue in unused if queue.counts.queued}

    def saved_counts(self, is_last: bool = False) -> dict[str, Any]:
        """Return each queue's entry for state.db. An unused, empty queue gets None, which deletes
        it.
        """
        return {
            f"{KEY_PREFIX}{places.distinct_name(name)}/{COUNTS_KEY}": _saved_form(
                name, queue, is_last
            )
            if queue in self.in_use or queue.counts.queued
            else None
            for name, queue in self.by_name.items()
        }

    def waiting(self) -> list[Segment]:
        """Return the oldest segment of each lane that is kept on disk and holds records."""
        lanes = (
            lane
            for queue in self.in_use
            if queue.counts.queued
            for lane in queue.lanes
            if lane.is_durable
        )
        return [oldest for lane in lanes if (oldest := lane.oldest)]

    def has_spent_files(self) -> bool:
        """Return whether any spool file has been sent completely, and can be deleted."""
        return any(lane.spent_files for queue in self.in_use for lane in queue.lanes)

    def needs_the_disk(self) -> bool:
        """Return whether a save must start at once.

        That is so if more of a backlog must be read, or if a kill would repeat an alert or event
        that has been sent.
        """
        for queue in self.in_use:
            if queue.alerts.has_sent_saved_records or queue.events.has_sent_saved_records:
                return True
            if queue.wants_save or queue.set_aside.is_changed:
                return True
            if queue.counts.queued and any(lane.segments_to_read() for lane in queue.lanes):
                return True
        return False

    def plan(self, plan: SavePlan) -> None:
        """Add to `plan` the spool files that must be written, read and deleted."""
        self._writes, self._reads = [], []
        for folder, queue, lane in self._lanes():
            queue.wants_save = queue.set_aside.is_changed = False
            self._writes += ((lane, *pair) for pair in lane.plan_writes(folder))
            plan.files_to_delete += (f"{folder}/{name}" for name in lane.spent_files)
            if queue in self.in_use:
                self._reads += (
                    (f"{folder}/{s.name}", queue, lane, s) for s in lane.segments_to_read()
                )
        plan.writes = [write for _, _, write in self._writes]
        plan.files_to_read = [entry[0] for entry in self._reads]

    def conclude(self, plan: SavePlan, result: SaveResult) -> None:
        """Tell the lanes what the save wrote and read, and count records lost to damage."""
        if result.is_committed:
            if deleted := {name.partition("/")[2] for name in plan.files_to_delete}:
                for _, _, lane in self._lanes():
                    lane.spent_files = [name for name in lane.spent_files if name not in deleted]
            for lane, segment, write in self._writes:
                if write.name in result.next_offsets:
                    lane.confirm_write(segment, write, result.next_offsets[write.name])
        for name, queue, lane, segment in self._reads:
            if name in result.read and (missing := lane.fill(segment, result.read[name])):
                queue.lose(missing)
                queue.counts.damaged += max(missing, 0)
                if missing > 0 and self._damage_log.allows():
                    skipped = counted(missing, "record")
                    logger.error(
                        "the spool file %s is damaged; %s skipped and counted", name, skipped
                    )
        self._writes, self._reads = [], []

    def _lanes(self) -> Iterator[tuple[str, Queue, Lane]]:
        """Yield every lane, with the name of its sink's folder and with its queue."""
        for name, queue in self.by_name.items():
            for lane in queue.lanes:
                yield places.distinct_name(name), queue, lane
