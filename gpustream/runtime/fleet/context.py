"""Holds what all the tasks of one `kafka` source have in common."""

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from gpustream.records import Value
from gpustream.runtime.pipeline import Pipeline
from gpustream.sources.kafka.options import KafkaOptions
from gpustream.storage.store import Store
from gpustream.throttle import Throttle
from gpustream.timings import Timings

logger = logging.getLogger(__name__)


@dataclass
class Context:
    """This lasts as long as the source does, however often that connects again."""

    pipeline: Pipeline
    store: Store
    timings: Timings
    options: KafkaOptions
    origin: str
    """This is the `origin` of the alerts that the tasks raise."""
    hold_until_saved: Callable[[], None]
    """This keeps the next alerts from the sinks until the notes about them have been written."""
    forget_in_views: Callable[[Collection[str], Collection[Value]], None]
    """This removes hosts and alerts from the views, except any that a task still has."""
    report_lost_state: Callable[[str], None]
    queued_hosts: Callable[[], set[str]]
    """This returns the hosts of which any source's partitions may have records queued."""
    partition_count: int = 0
    longest_heartbeat_seconds: float = 0.0
    """No heartbeat that has been read had a longer interval than this."""
    records_read: int = 0
    records_skipped: int = 0
    _skip_log: Throttle = field(default_factory=Throttle)

    def skip(self, place: str, why: object, count: int = 1) -> None:
        """Count messages that are lost, and log their place and the reason unless that was just
        done."""
        self.records_skipped += count
        if self._skip_log.allows():
            name, total = self.options.name, self.records_skipped
            logger.warning("%s: %s: %s (%d skipped in all)", name, place, why, total)
