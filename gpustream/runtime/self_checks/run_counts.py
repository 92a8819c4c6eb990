"""Works out what has become of the records in this run alone, for alerts and for the exit.

A queue's counts are saved with it, so they include earlier runs.
"""

import logging

from gpustream.runtime.sink_set import SinkSet
from gpustream.storage.queue import Counts
from gpustream.storage.queue_set import QueueSet
from gpustream.wording import counted

logger = logging.getLogger(__name__)


class RunCounts:
    """This subtracts from each queue's counts what they were when the run began."""

    def __init__(self, queues: QueueSet, sinks: SinkSet) -> None:
        self._queues, self._sinks = queues, sinks
        self._at_start: dict[str, Counts] = {}

    def begin(self) -> None:
        """Note the counts that the queues were restored with."""
        queues = self._queues.by_name.items()
        self._at_start = {name: Counts(**vars(queue.counts)) for name, queue in queues}

    def of(self, sink: str) -> Counts:
        """Return a sink's counts in this run. A backlog from an earlier one counts as received."""
        now, before = self._queues.by_name[sink].counts, self._at_start.get(sink, Counts())
        counts = Counts(**{key: count - getattr(before, key) for key, count in vars(now).items()})
        counts.received, counts.queued = counts.received + before.queued, now.queued
        return counts

    def log_summary(self) -> None:
        """Log each sink's counts as the run ends, as a warning if it did not get everything."""
        for name, queue in self._queues.by_name.items():
            is_saved = queue.is_on_disk and not any(lane.count_unsaved() for lane in queue.lanes)
            if name not in self._sinks.counts() and (is_saved or queue in self._queues.in_use):
                continue
            counts, fate = self.of(name), ""
            if counts.queued:
                fate = " (in the spool)" if is_saved else " (those in memory are lost)"
            unwritten = counts.dropped, counts.rejected, counts.queued
            logger.log(
                logging.WARNING if any(unwritten) else logging.DEBUG,
                "%s: of %s, %s written, %s dropped, %s rejected and %s left unsent%s",
                name,
                counted(counts.received, "record"),
                *(f"{count:,}" for count in (counts.written, *unwritten)),
                fate,
            )
